#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <random>
#include <vector>

#include "simulator/clock.hpp"

namespace allocator::simulator {

enum class Schedule : int { kLazy, kEager, kSeeded };

/// A queue of work for each stream, and the choice of when it runs. Callers hold the mutex, which
/// any call that runs work may release for a while.
class Scheduler {
 public:
  Scheduler(std::mutex& mutex, Schedule schedule, uint64_t seed)
      : mutex_(mutex), schedule_(schedule), random_(seed) {}

  size_t add_lane();
  void set_stalled(size_t lane, bool stalled);

  /// Queues `action` to run once all of `after` has. It may keep `held_bytes` until then.
  void push(size_t lane, Clock after, std::function<void()> action, size_t held_bytes = 0);

  /// Runs whatever the schedule runs unasked.
  void proceed();

  /// Whether all of `target` has run. Asking often enough makes it so, unless a lane is stalled.
  bool poll(const Clock& target);

  /// Runs all of `target` and nothing else, stalled or not.
  void finish(const Clock& target);

  const Clock& executed() const { return executed_; }

  /// Calls the program's own code without the mutex, as that may need the interpreter's lock.
  void call_out(const std::function<void()>& function);

  /// Returns once no other thread is in the middle of a call.
  void wait_for_callers();

 private:
  struct Work {
    Clock after;
    std::function<void()> action;
    uint64_t serial;
    size_t weight;
  };
  struct Lane {
    std::deque<Work> queue;
    size_t weight = 0;
    unsigned refusals = 0;
    bool stalled = false;
    bool running = false;
  };

  /// Runs one operation of `target`, or of any lane if it is null. False if none can run.
  bool step(const Clock* target, bool despite_stalls);

  std::mutex& mutex_;
  std::condition_variable_any changed_;
  Schedule schedule_;
  std::mt19937_64 random_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  Clock executed_;
  uint64_t serial_ = 0;
  size_t threads_away_ = 0;
};

}  // namespace allocator::simulator
