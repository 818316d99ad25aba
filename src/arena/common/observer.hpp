#pragma once

#include <cstdint>

#include "arena/common/request.hpp"

namespace allocator::core {

/// Is told of every block of an arena, on the caller's thread and under the arena's lock.
class Observer {
 public:
  virtual void allocated(uintptr_t address, const Request& request) noexcept = 0;
  virtual void freed(uintptr_t address) noexcept = 0;
  /// Is called in the child of a fork.
  virtual void forked() noexcept = 0;

 protected:
  ~Observer() = default;
};

}  // namespace allocator::core
