#pragma once

#include <atomic>

#include "base/compiler.hpp"

namespace allocator::core {

/// A lock for sections of some tens of nanoseconds: one atomic instruction to take, none to leave.
/// Waiters poll, at first spinning and then sleeping.
class Lock {
 public:
  void lock() noexcept {
    if (ALLOCATOR_UNLIKELY(held_.exchange(true, std::memory_order_acquire))) wait_and_lock();
  }

  void unlock() noexcept { held_.store(false, std::memory_order_release); }

 private:
  void wait_and_lock() noexcept;

  std::atomic<bool> held_{false};
};

}  // namespace allocator::core
