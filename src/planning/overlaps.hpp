#pragma once

#include <vector>

#include "planning/instance.hpp"

namespace allocator::core::planning {

/// Lists the items that are live with each item. The lists are quadratic in size, so they are for
/// small instances only.
class Overlaps {
 public:
  static bool is_affordable(const Instance& instance) {
    return instance.count() <= 5000 && instance.cells() + 2 * instance.pairs() <= 4'000'000;
  }

  Overlaps(const Instance& instance, Budget& budget);

  Slice<Index> live_at(Instant instant) const { return live_at_[instant]; }
  Slice<Index> live_with(Index item) const { return live_with_[item]; }
  /// The fixed items among live_with(item), in order of offset.
  Slice<Index> fixed_with(Index item) const { return fixed_with_[item]; }
  /// An item's peers have the same runs and alignment as it has. A fixed item is nobody's peer.
  Slice<Index> peers_of(Index item) const { return peers_[item]; }

 private:
  class Lists {
   public:
    void add(Index entry) { entries_.push_back(entry); }
    void end_list() { starts_.push_back(static_cast<Index>(entries_.size())); }
    Slice<Index> operator[](size_t i) const {
      return {entries_.data() + starts_[i], entries_.data() + starts_[i + 1]};
    }

   private:
    std::vector<Index> entries_;
    std::vector<Index> starts_{0};
  };

  Lists live_at_, live_with_, fixed_with_, peers_;
};

}  // namespace allocator::core::planning
