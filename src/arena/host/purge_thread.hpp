#pragma once

#include <pthread.h>
#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "base/lock.hpp"
#include "base/time_budget.hpp"

namespace allocator::core {

/// The thread that releases idle memory. It exists only while it has something to wait for, and
/// never across a fork: Python warns when a process with any native thread forks.
class PurgeThread {
 public:
  /// Does what is due, and returns when to come again by read_clock(), or infinity.
  using Work = double (*)();

  explicit PurgeThread(Work work) : work_(work) {}

  /// Has the work done soon, starting the thread if need be.
  void wake() noexcept;
  /// Whether the system refused the thread a while ago, so that wake() should try again.
  static bool wants_retry() noexcept {
    const double due = retry_at_.load(std::memory_order_relaxed);
    return due != 0 && read_clock() >= due;
  }
  /// Acts as wake() only if the thread is running, so that it ends if it is no longer needed.
  void remind() noexcept;

  /// Ends the thread and keeps it from starting. Afterwards it starts at the next wake().
  void before_fork() noexcept;
  void after_fork() noexcept { control_.unlock(); }
  /// Ends the thread until the next wake(), so that no checker finds it left over at exit.
  void stop() noexcept {
    before_fork();
    after_fork();
  }

 private:
  bool notify() noexcept;
  void start() noexcept;
  void join() noexcept;
  void run() noexcept;

  static inline std::atomic<double> retry_at_{0};
  const Work work_;

  /// This guards starting and joining. The thread itself never takes it.
  Mutex control_;
  pthread_t thread_{};
  bool joinable_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  pid_t thread_id_ = 0;
  bool running_ = false;
  bool woken_ = false;
  bool stopping_ = false;
};

}  // namespace allocator::core
