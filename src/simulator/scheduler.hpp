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

/// Holds a queue of work for each stream, and decides when the work runs. Callers must hold the
/// mutex. Any call that runs work may release the mutex for a while.
class Scheduler {
 public:
  Scheduler(std::mutex& mutex, Schedule schedule, uint64_t seed)
      : mutex_(mutex), schedule_(schedule), random_(seed) {}

  size_t add_queue();
  void set_stalled(size_t queue, bool stalled);

  /// Queues `action` to run after all the work in `after`. `held_bytes` is the memory that the
  /// action holds until then, which counts against the queue's depth.
  void push(size_t queue, Clock after, std::function<void()> action, size_t held_bytes = 0);

  /// Runs work that nobody waits for: all on an eager schedule, some if seeded, none if lazy.
  void proceed();

  /// Returns whether all the work in `target` has run. Repeated polls run that work, unless its
  /// queue is stalled, so that a polling loop ends.
  bool poll(const Clock& target);

  /// Runs all the work in `target`, even on stalled queues.
  void finish(const Clock& target);

  const Clock& executed() const { return executed_; }

  /// Calls the program's own code with the mutex released, because that code may need the GIL.
  void call_unlocked(const std::function<void()>& function);

  /// Returns once no other thread is in the middle of a call.
  void wait_for_callers();

 private:
  struct Work {
    Clock after;
    std::function<void()> action;
    uint64_t serial;
    size_t slots;
  };
  struct Queue {
    std::deque<Work> pending;
    size_t slots = 0;
    unsigned failed_polls = 0;
    bool stalled = false;
    bool running = false;
  };

  /// Runs one operation of `target`, or of any queue if it is null. Returns false if none can run.
  bool step(const Clock* target, bool despite_stalls);

  std::mutex& mutex_;
  std::condition_variable_any changed_;
  Schedule schedule_;
  std::mt19937_64 random_;
  std::vector<std::unique_ptr<Queue>> queues_;
  Clock executed_;
  uint64_t serial_ = 0;
  size_t threads_unlocked_ = 0;
};

}  // namespace allocator::simulator
