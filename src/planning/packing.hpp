#pragma once

#include <vector>

#include "planning/overlaps.hpp"

namespace allocator::core::planning {

/// A plan that is being built from the bottom up, within a target height. A completion puts every
/// other item above the placed ones that it overlaps. All that is deduced here holds for every
/// completion, which is what makes a failed search a proof.
///
/// A change returns false if no completion is left; undo() must follow.
class Packing {
 public:
  Packing(const Instance& instance, const Overlaps& overlaps, Budget& budget);

  bool reset(Bytes target);

  /// Places `item` at its lowest offset, which must be the floor over all its life.
  bool place(Index item);
  /// Records that no completion has `item` at that offset, and raises its lowest offset.
  bool rule_out(Index item);

  size_t mark() const { return trail_.size(); }
  void undo(size_t mark);

  bool is_placed(Index item) const { return lowest_[item] == kNowhere; }
  /// The least offset that the item can still have.
  Bytes lowest(Index item) const { return lowest_[item]; }
  /// The offset at which the item would rest on the items that are already placed.
  Bytes resting(Index item) const { return resting_[item]; }
  /// The least of lowest() among the unplaced items that are live; kNowhere if there is none.
  Bytes floor(Instant t) const { return floor_[t]; }

  /// The instant at which the last change failed.
  Instant conflict() const { return conflict_; }
  /// Only the offsets of placed items are meaningful.
  const Offsets& offsets() const { return resting_; }

 private:
  struct Change {
    Bytes* entry;
    Bytes before;
  };

  void set(Bytes& entry, Bytes value) {
    trail_.push_back({&entry, entry});
    entry = value;
  }
  Bytes clear_of_fixed(Index item, Bytes offset);
  bool raise(Index item, Bytes offset);
  bool lift(Index item);
  bool raise_floors();

  const Instance& instance_;
  const Overlaps& overlaps_;
  Budget& budget_;
  const std::vector<Bytes> loads_;
  const std::vector<Bytes> top_padding_;
  Bytes target_ = 0;

  std::vector<Bytes> lowest_, resting_;
  std::vector<Bytes> floor_, remaining_, ceiling_;
  /// For each instant, an item whose lowest offset was the floor. While that holds, the floor need
  /// not be computed again.
  std::vector<Index> witness_;
  /// The instants whose floors may have to rise.
  Run stale_{};
  Instant conflict_ = 0;
  std::vector<Change> trail_;
  std::vector<Index> peers_to_lift_;
};

}  // namespace allocator::core::planning
