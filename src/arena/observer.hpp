#pragma once

#include <cstdint>

#include "arena/ledger.hpp"
#include "arena/request.hpp"

namespace allocator::core {

/// Hears of every block of an arena, on the caller's thread and under the arena's lock.
class Observer {
 public:
  virtual void allocated(uintptr_t address, const Request& request, Client client) noexcept = 0;
  virtual void freed(uintptr_t address) noexcept = 0;
  /// In the child.
  virtual void forked() noexcept = 0;

 protected:
  ~Observer() = default;
};

}  // namespace allocator::core
