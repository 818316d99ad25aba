#pragma once

#include <vector>

#include "planning/instance.hpp"

namespace allocator::core::planning {

/// Finds the item of highest priority whose life lies inside a stretch of time: a k-d tree over
/// (first, last), each of whose nodes knows its best item.
class FitTree {
 public:
  static constexpr Index kNone = UINT32_MAX;

  FitTree(const Instance& instance, Budget& budget);

  /// Inserts every item that is not fixed. Of two equal priorities, the earlier item's wins.
  void fill(const std::vector<uint32_t>& priorities);

  /// Removes and returns the best item inside `stretch`, or kNone.
  Index take_best(Run stretch);
  void put_back(Index item, uint32_t priority);

 private:
  /// A key has the priority in its high half and the item in its low half. Zero means no item.
  using Key = uint64_t;

  struct Point {
    Run hull;
    Key key;
  };
  struct Node {
    Run inner;  ///< the latest first and the earliest last
    Run outer;  ///< the earliest first and the latest last
    Key best;
  };

  static Key key_of(Index item, uint32_t priority) { return Key{priority} << 32 | ~item; }
  static Index item_of(Key key) { return ~static_cast<Index>(key); }

  void build(size_t node, size_t begin, size_t end);
  void set(Index item, Key key);
  Key best_of_leaf(size_t leaf) const;

  const Instance& instance_;
  Budget& budget_;
  size_t leaves_ = 1;
  /// Node 1 is the root, and the children of node n are 2n and 2n + 1.
  std::vector<Node> nodes_;
  std::vector<Point> points_;
  std::vector<Index> point_of_;
};

}  // namespace allocator::core::planning
