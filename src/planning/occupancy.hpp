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

  /// The lowest aligned offset, from `offset` on, at which `item` is in nobody's way.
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
  /// Of the items that are not fixed.
  Bytes smallest_ = INT64_MAX;
  std::vector<Level> levels_;
  std::vector<Cursor> cursors_;
};

/// Largest first, each at the lowest offset that is free. Empty if it would reach `ceiling`.
Offsets greedy_by_size(const Instance& instance, Bytes ceiling, Budget& budget);

}  // namespace allocator::core::planning
