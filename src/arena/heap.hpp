#pragma once

#include <array>
#include <memory>
#include <vector>

#include "arena/pages.hpp"
#include "arena/ranges.hpp"
#include "arena/request.hpp"

namespace allocator::core {

/// Hands out ranges of addresses with pages behind them. A call that fails leaves every range as it
/// was, and the reason in its request. Not thread-safe.
class Heap {
 public:
  /// Unless `given` is empty, it is all the memory that there will be.
  Heap(Backend& backend, Interval given);

  /// Ranges of different pools never share a region. There is one at first.
  void add_pool() { pools_.push_back(std::make_unique<Zones>()); }

  /// The zone in which a block of `size` wastes least.
  Zone zone_for(size_t size, Effort effort) const noexcept;

  Range* take(Request& request, Zone zone);
  void give_back(Range* range) noexcept;

  /// Changes the size of `range` to the request's, where it stands.
  bool resize(Range* range, Request& request);

  /// Gives a larger range that has taken over the first `kept` bytes, mostly by moving their pages,
  /// and ends `range`.
  Range* relocate(Range* range, size_t kept, Request& request);

  /// Releases idle pages as Pages::release_idle() does, and then the regions that are left empty.
  void release_idle(bool only_aged) noexcept;

  /// Releases the free parts of huge pages that are in use.
  void hollow_out(bool only_aged) noexcept;

  Pages& pages() noexcept { return pages_; }

 private:
  using Zones = std::array<Ranges, 3>;

  Ranges& ranges_of(size_t pool, Zone zone) noexcept {
    return (*pools_[pool])[static_cast<size_t>(zone)];
  }
  Ranges& ranges_of(const Region& region) noexcept { return ranges_of(region.pool, region.zone); }
  Range* place(Request& request, Zone zone, size_t alignment, size_t phase);
  Region* add_paged_region(Zone zone, size_t block_size);
  Region* add_whole_region(Request& request, Zone zone, size_t block_size);
  bool extend(Request& request, Zone zone, size_t alignment);

  Backend& backend_;
  const Placement placement_;
  const bool is_given_;
  Pages pages_;
  std::vector<std::unique_ptr<Zones>> pools_;
};

}  // namespace allocator::core
