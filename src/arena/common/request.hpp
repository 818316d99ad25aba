#pragma once

#include <cstddef>
#include <cstdint>

#include "arena/common/client.hpp"
#include "device/backend.hpp"

namespace allocator::core {

/// What a caller asks of an arena.
struct Request {
  size_t size;
  /// A power of two.
  size_t alignment = ALLOCATOR_MIN_ALIGNMENT;
  Client client = Client::direct;
  Stream stream = ALLOCATOR_STREAM_DEFAULT;
  bool zeroed = false;
};

/// What meets a request.
struct Allocation {
  uintptr_t address = 0;
  /// The block's addresses that are known to hold zeros.
  Interval zeros = {};
};

}  // namespace allocator::core
