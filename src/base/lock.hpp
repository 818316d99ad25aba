#pragma once

#include <atomic>
#include <mutex>

#include "base/assert.hpp"
#include "base/compiler.hpp"

namespace allocator::core {

/// How many of the core's locks this thread holds. The core calls malloc while it holds them, and
/// the hook for malloc must not send those calls back to an arena.
inline ALLOCATOR_FAST_TLS unsigned locks_held = 0;

/// A lock for sections of some tens of nanoseconds: one atomic instruction to take, none to leave.
/// Waiters poll, at first spinning and then sleeping.
class Lock {
 public:
  void lock() noexcept {
    if (ALLOCATOR_UNLIKELY(held_.exchange(true, std::memory_order_acquire))) wait_and_lock();
    ++locks_held;
  }

  void unlock() noexcept {
    ALLOCATOR_ASSERT(is_held());
    --locks_held;
    held_.store(false, std::memory_order_release);
  }

  /// For assertions. It cannot tell which thread holds the lock.
  bool is_held() const noexcept { return held_.load(std::memory_order_relaxed); }

 private:
  void wait_and_lock() noexcept;

  std::atomic<bool> held_{false};
};

/// A lock for long sections. Waiters sleep.
class Mutex {
 public:
  void lock() noexcept {
    mutex_.lock();
    ++locks_held;
  }

  void unlock() noexcept {
    --locks_held;
    mutex_.unlock();
  }

 private:
  std::mutex mutex_;
};

/// Releases a held lock for the length of a scope.
class Unlocked {
 public:
  explicit Unlocked(Lock& lock) noexcept : lock_(lock) { lock.unlock(); }
  Unlocked(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  Lock& lock_;
};

}  // namespace allocator::core
