#pragma once

#include <array>

#include "arena/pages.hpp"
#include "arena/ranges.hpp"
#include "arena/request.hpp"

namespace allocator::core {

/// Hands out ranges of addresses with pages behind them. A call that fails leaves every range as it
/// was, and the reason in its request. Not thread-safe.
class Heap {
 public:
  explicit Heap(Backend& backend) : backend_(backend), pages_(backend) {}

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
  Ranges& ranges_of(Zone zone) noexcept { return ranges_[static_cast<size_t>(zone)]; }
  Range* place(Request& request, Zone zone, size_t alignment, size_t phase);
  bool extend(Zone zone, size_t block_size);

  Backend& backend_;
  Pages pages_;
  std::array<Ranges, 3> ranges_;
};

}  // namespace allocator::core
