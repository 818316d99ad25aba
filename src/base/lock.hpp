#pragma once

#include <atomic>

#include "base/assert.hpp"
#include "base/compiler.hpp"

namespace allocator::core {

/// A lock for sections of some tens of nanoseconds: one atomic instruction to take, none to leave.
/// Waiters poll, at first spinning and then sleeping.
class Lock {
 public:
  void lock() noexcept {
    if (ALLOCATOR_UNLIKELY(held_.exchange(true, std::memory_order_acquire))) wait_and_lock();
  }

  void unlock() noexcept {
    ALLOCATOR_ASSERT(is_held());
    held_.store(false, std::memory_order_release);
  }

  /// For assertions. It cannot tell which thread holds the lock.
  bool is_held() const noexcept { return held_.load(std::memory_order_relaxed); }

 private:
  void wait_and_lock() noexcept;

  std::atomic<bool> held_{false};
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
