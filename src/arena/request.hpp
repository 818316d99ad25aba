#pragma once

#include <cstddef>

#include "base/size.hpp"
#include "device/backend.hpp"

namespace allocator::core {

/// How far a request may go. The arena tries each in turn, reclaiming more in between.
enum class Effort {
  reuse,    ///< only if the arena would hold no more than it has needed before
  grow,     ///< up to the limit
  squeeze,  ///< with the least rounding, at some cost in speed
};

enum class Refusal { none, would_grow, limit, system };

/// One request on its way down through blocks, heap and pages, and what it learns there.
struct Request {
  size_t size = 0;
  size_t alignment = 0;
  Stream stream = ALLOCATOR_STREAM_DEFAULT;
  bool zeroed = false;
  Effort effort = Effort::reuse;
  /// Which set of regions to take from: each stream has its own.
  size_t pool = 0;
  /// Whether no work is pending on any idle page, so that a device's may be moved or released.
  bool is_device_idle = false;

  Refusal refusal = Refusal::none;
  /// Addresses around the block that are known to hold zeros.
  Interval zeros = {};
};

}  // namespace allocator::core
