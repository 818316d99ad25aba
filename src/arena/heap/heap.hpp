#pragma once

#include <array>
#include <memory>
#include <vector>

#include "arena/heap/pages.hpp"
#include "arena/heap/range_request.hpp"
#include "arena/heap/ranges.hpp"

namespace allocator::core {

/// A range that has been taken.
struct PlacedRange {
  Range* range;
  /// Its addresses that are known to hold zeros.
  Interval zeros;
};

/// Hands out ranges of addresses with pages behind them. A call that is refused, or that throws
/// std::bad_alloc, leaves every range as it was. Not thread-safe.
class Heap {
 public:
  /// Unless `given` is empty, it is all the memory that there will be.
  Heap(Backend& backend, Interval given);

  /// Has `prepare` called for each new region. If it returns false, the region is not added.
  void prepare_regions_with(bool (*prepare)(Interval addresses)) noexcept { prepare_ = prepare; }

  /// Returns the number of a new pool. Ranges of different pools never share a region. Pool 0
  /// exists from the start. Without `huge_pages`, the system's pages behind ours are small, and no
  /// idle page is moved into the pool or out of it.
  size_t add_pool(bool huge_pages = true);

  /// The zone in which a block of `size` wastes least.
  Zone zone_for(size_t size, Effort effort) const noexcept;

  Result<PlacedRange> take(const RangeRequest& request, Zone zone);
  void give_back(Range* range) noexcept;

  /// Changes the size of `range` to the request's, and keeps its first `kept` bytes. If there is no
  /// room where it stands, or it is in another pool, its pages move to a new range, and `range`
  /// ends.
  Result<Range*> resize(Range* range, size_t kept, const RangeRequest& request);

  /// Releases idle pages as Pages::release_idle() does, and then the regions that are left empty.
  void release_idle(bool only_aged) noexcept;

  /// Takes one empty region out of the heap, and returns its addresses for the caller to unreserve.
  /// They are empty if there is no such region.
  Interval detach_empty_region() noexcept;

  /// Decommits the free parts of pages that are in use, in all regions or the chosen ones.
  void decommit_holes(bool only_aged, bool (*is_chosen)(const Region&) = nullptr) noexcept;

  Pages& pages() noexcept { return pages_; }

 private:
  struct Pool {
    bool huge_pages;
    std::array<Ranges, 3> zones = {};
  };

  Ranges& ranges_of(size_t pool, Zone zone) noexcept {
    return pools_[pool]->zones[static_cast<size_t>(zone)];
  }
  Ranges& ranges_of(const Region& region) noexcept { return ranges_of(region.pool, region.zone); }
  Result<Range*> resize_in_place(Range* range, const RangeRequest& request);
  Result<Range*> relocate(Range* range, size_t kept, const RangeRequest& request);
  Result<Range*> place(const RangeRequest& request, Zone zone, size_t alignment, size_t phase);
  bool would_pin_a_region(const Range& range, Effort effort) const noexcept;
  Result<Region*> add_paged_region(size_t pool, Zone zone, size_t block_size);
  Result<Region*> add_whole_region(Effort effort, Zone zone, size_t block_size);
  Result<Region*> extend(const RangeRequest& request, Zone zone, size_t alignment);

  Backend& backend_;
  const Placement placement_;
  const bool is_given_;
  bool (*prepare_)(Interval) = nullptr;
  Pages pages_;
  std::vector<std::unique_ptr<Pool>> pools_;
};

}  // namespace allocator::core
