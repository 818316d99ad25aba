#pragma once

#include <vector>

#include "planning/instance.hpp"

namespace allocator::core::planning {

/// The places that items have taken, indexed by time. It starts with the fixed items.
///
/// Time is cut into buckets, each with a list in order of offset. Longer runs go to a coarser level
/// of buckets, so that each is in only a few lists.
class Occupancy {
 public:
  Occupancy(const Instance& instance, Budget& budget);

  void add(const Item& item, Bytes offset);

  /// Returns the lowest aligned offset, from `offset` on, at which `item` overlaps no other.
  Bytes lowest_fit(const Item& item, Bytes offset);

 private:
  struct Place {
    Bytes offset, top;
    Run run;
  };
  struct Level {
    unsigned shift;
    std::vector<std::vector<Place>> buckets;
  };
  struct Cursor {
    Slice<Place> ahead;
    Run run;
  };

  const Instance& instance_;
  Budget& budget_;
  /// The smallest size among the items that are not fixed. No narrower hole is of any use.
  Bytes smallest_ = INT64_MAX;
  std::vector<Level> levels_;
  std::vector<Cursor> cursors_;
};

/// Places the largest items first, each at the lowest free offset. Returns no offsets if the plan
/// would reach `ceiling`.
Offsets greedy_by_size(const Instance& instance, Bytes ceiling, Budget& budget);

}  // namespace allocator::core::planning
