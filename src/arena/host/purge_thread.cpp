#include "arena/host/purge_thread.hpp"

#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>

#include "base/size.hpp"

namespace allocator::core {

void PurgeThread::wake() noexcept {
  const std::lock_guard<Mutex> control(control_);
  if (notify()) return;
  join();
  start();
}

void PurgeThread::remind() noexcept {
  const std::lock_guard<Mutex> control(control_);
  notify();
}

void PurgeThread::before_fork() noexcept {
  control_.lock();
  {
    const std::lock_guard<std::mutex> guard(mutex_);
    stopping_ = true;
  }
  notify();
  join();
  stopping_ = false;
}

/// Returns whether the thread is running, and so will see the notice.
bool PurgeThread::notify() noexcept {
  const std::lock_guard<std::mutex> guard(mutex_);
  woken_ = true;
  changed_.notify_one();
  return running_;
}

void PurgeThread::start() noexcept {
  // The thread inherits this mask, and so takes none of the program's signals.
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);

  const auto entry = [](void* self) -> void* {
    static_cast<PurgeThread*>(self)->run();
    return nullptr;
  };
  // A small stack suits `ulimit -v`, but other libraries' thread-local data may not fit in it.
  pthread_attr_t small_stack;
  pthread_attr_init(&small_stack);
  pthread_attr_setstacksize(&small_stack, 512 * KiB);
  const std::lock_guard<std::mutex> guard(mutex_);
  running_ = joinable_ = pthread_create(&thread_, &small_stack, entry, this) == 0 ||
                         pthread_create(&thread_, nullptr, entry, this) == 0;
  constexpr double kRetryDelay = 0.1;
  retry_at_ = running_ ? 0 : read_clock() + kRetryDelay;
  pthread_attr_destroy(&small_stack);
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

void PurgeThread::join() noexcept {
  if (!joinable_) return;
  pthread_join(thread_, nullptr);
  joinable_ = false;
  // The kernel counts a thread for a moment longer than it takes to join it.
  for (int i = 0; i < 1000 && syscall(SYS_tgkill, getpid(), thread_id_, 0) == 0; ++i) sched_yield();
}

void PurgeThread::run() noexcept {
  constexpr double kLongestSleep = 3600;  // This keeps the conversion below in range.
  pthread_setname_np(pthread_self(), "allocator-idle");
  std::unique_lock<std::mutex> lock(mutex_);
  thread_id_ = static_cast<pid_t>(syscall(SYS_gettid));
  while (!stopping_) {
    woken_ = false;
    lock.unlock();
    const double due = work_();
    lock.lock();
    if (std::isinf(due) && !woken_) break;
    const std::chrono::duration<double> wait(std::min(due - read_clock(), kLongestSleep));
    changed_.wait_for(lock, wait, [&] { return woken_ || stopping_; });
  }
  running_ = false;
}

}  // namespace allocator::core
