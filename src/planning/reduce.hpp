// Turns the caller's buffers into the solvers' items.
#pragma once

#include <vector>

#include "planning/instance.hpp"
#include "planning/problem.hpp"

namespace allocator::core::planning {

/// Says how to treat a gap that keeps some of a buffer's bytes.
enum class PartialGaps {
  keep_all,  ///< every plan of the instance is valid
  loosen,    ///< the kept bytes may be anywhere, so every bound of the instance is true
};

struct Reduction {
  /// An item's source is the index of its root.
  std::vector<Item> items;
  std::vector<Period> periods;
  /// For each root, its fixed offset or ALLOCATOR_NONE.
  std::vector<int64_t> fixed;
  /// These items are empty or never needed, so they overlap nothing. `fixed` holds each one's
  /// offset.
  std::vector<Item> conflict_free;
};

/// Throws an Error if a buffer's constraints contradict each other or those of its aliases.
Reduction reduce(const Problem& problem, PartialGaps partial_gaps);

}  // namespace allocator::core::planning
