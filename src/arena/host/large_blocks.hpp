#pragma once

#include "arena/common/request.hpp"
#include "arena/heap/heap.hpp"
#include "arena/host/density.hpp"
#include "arena/host/span.hpp"
#include "base/time_budget.hpp"

namespace allocator::core {

/// Chooses the pages of each block that is too large for a slab, and cleans up after it.
///
/// A block that DensityTracker trusts goes among the huge pages, which are recycled. A probe goes
/// to another pool of the heap, whose pages are small. Not thread-safe.
class LargeBlocks {
 public:
  LargeBlocks(Heap& heap, Backend& backend);

  /// Gives `span` its range, size and class. Returns the addresses that are known to hold zeros.
  Result<Interval> take(Span& span, const Request& request, unsigned size_class, Effort effort);
  void give_back(Span& span) noexcept;

  /// Resizes a block that has no class, without copying most of it. Its range may change.
  Refusal resize(Span& span, const Request& request);

  /// Undoes what the owner of a freed block may have done to its pages. See Backend::reset().
  void reset_pages(const Span& span) noexcept {
    reset_pages(span, *span.range->region, span.range->addresses());
  }

  /// Gives a block huge pages, whatever its kind has earned.
  void advise_huge_pages(Span& span) noexcept;

  /// These two do for blocks in fine pages what Slabs does for slots.
  void decommit_fine_holes() noexcept;
  size_t freed_fine_bytes() const noexcept { return freed_fine_bytes_; }

 private:
  Trust trust_for(const Span& span, size_t size) const noexcept;
  bool may_lend(const Span& span, size_t bytes) const noexcept;
  size_t pool_for(const Span& span, Trust trust) const noexcept;
  Density measure(const Span& span) noexcept;
  void count_take(const Span& span) noexcept;
  void count_give_back(const Span& span, Interval block, Density density) noexcept;
  void reset_pages(const Span& span, Region& region, Interval addresses) noexcept;
  void withdraw_advice(Region& region, Interval addresses) noexcept;
  TimeBudget& budget_for(const Span& span) noexcept;

  Heap& heap_;
  Backend& backend_;
  const size_t probe_pool_;
  /// Zeros that were only read look resident, and would make any other probe look dense.
  const size_t zeroed_probe_pool_;
  /// This takes the place of pool 0 for clients that have turned huge pages off.
  const size_t small_page_pool_;
  const bool are_huge_pages_default_;
  DensityTracker density_;
  size_t borrowed_by_new_kinds_ = 0;
  size_t freed_fine_bytes_ = 0;

  // Measuring a block and resetting its pages each take a few microseconds. These budgets run out
  // only if blocks come and go far faster than they could be written, or, for trusted blocks under
  // kAlwaysFresh, in a loop in which glibc would not reset them either.
  TimeBudget always_fresh_budget_{0.05, 0.02, CLOCK_MONOTONIC};
  TimeBudget probe_budget_{0.01, 0.05};
  TimeBudget trusted_budget_{0.001, 0.01};
};

}  // namespace allocator::core
