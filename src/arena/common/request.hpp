#pragma once

#include <cstddef>
#include <cstdint>

#include "arena/common/client.hpp"
#include "device/backend.hpp"

namespace allocator::core {

/// What the caller's own allocator would do about huge pages for a large block of pageable memory.
enum class HugePages : uint8_t {
  earned,    ///< It does not ask. We give them to kinds of request that fill their blocks.
  always,    ///< It asks for them, as NumPy does.
  recycled,  ///< It asks for them, and recycles them however little is written, as Arrow does.
  never,     ///< Its user has turned them off.
};

/// What a caller asks of an arena.
struct Request {
  size_t size;
  /// A power of two.
  size_t alignment = ALLOCATOR_MIN_ALIGNMENT;
  Client client = Client::direct;
  Stream stream = ALLOCATOR_STREAM_DEFAULT;
  bool zeroed = false;
  HugePages huge_pages = HugePages::earned;
  /// The block takes the place of a smaller one, and so is likely to grow again.
  bool is_growth = false;
};

/// The block that an arena gives for a request.
struct Allocation {
  uintptr_t address = 0;
  /// The block's addresses that are known to hold zeros.
  Interval zeros = {};
  /// Little of the block may ever be written, so clearing or filling it must not make it resident.
  bool may_be_sparse = false;
};

}  // namespace allocator::core
