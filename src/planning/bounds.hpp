#pragma once

#include "planning/instance.hpp"

namespace allocator::core::planning {

struct Bounds {
  Bytes max_load = 0;
  Instant fullest = 0;
  /// No plan is smaller. Alignment and fixed offsets can raise it above the load.
  Bytes least_size = 0;
};

Bounds find_bounds(const Instance& instance);

/// Gives, for each instant, the most padding that a live item has. A bound may leave that much out,
/// because the topmost item needs no padding.
std::vector<Bytes> greatest_padding(const Instance& instance);

}  // namespace allocator::core::planning
