#include "arena/host/large_blocks.hpp"

#include <algorithm>

#include "arena/host/address_map.hpp"
#include "device/host_system.hpp"

namespace allocator::core {
namespace {

/// Blocks up to this size are always on small pages, and have too few for density to matter.
constexpr size_t kLargestUntracked = 32 * KiB;

/// glibc never gives a smaller block a mapping of its own, so no program can count on losing it.
constexpr size_t kSmallestReset = 128 * KiB;

/// NumPy asks for huge pages from this size on.
constexpr size_t kSmallestAdvised = 4 * MiB;

/// Sparse blocks leave their pages for the next one, as in glibc's heap, while no more is idle.
constexpr size_t kMostIdleProbeBytes = 8 * MiB;

constexpr size_t kSmallPage = 4 * KiB;
constexpr double kInspectionSeconds = 3e-6;

}  // namespace

LargeBlocks::LargeBlocks(Heap& heap, Backend& backend)
    : heap_(heap),
      backend_(backend),
      probe_pool_(heap.add_pool(/*huge_pages=*/false)),
      zeroed_probe_pool_(heap.add_pool(/*huge_pages=*/false)),
      are_huge_pages_default_(host::are_huge_pages_default()) {}

Result<Interval> LargeBlocks::take(Span& span, const Request& request, unsigned size_class,
                                   Effort effort) {
  DensityTracker::Kind* kind =
      request.size > kLargestUntracked ? &density_.kind_of(request) : nullptr;
  // A thread cache would keep the first blocks of a kind from being measured and reset.
  if (kind != nullptr && !kind->has_freed && request.size >= kSmallestReset) size_class = kUncached;
  size_t size =
      size_class == kUncached ? std::max(request.size, AddressMap::kCell) : class_size(size_class);
  const Zone zone = heap_.zone_for(size, effort);
  const Trust trust = kind != nullptr ? trust_for(*kind, request, size) : Trust::probe;
  const bool is_trusted = trust != Trust::probe;
  const size_t pool =
      kind == nullptr || is_trusted || zone == Zone::fine ? 0 : probe_pool_of(*kind);

  // Only whole pages can be measured, released and reset.
  size_t alignment = request.alignment;
  if (zone != Zone::fine && (!is_trusted || size >= kAlwaysFresh)) {
    size = align_up(size, kSmallPage);
    if (is_trusted) alignment = std::max(alignment, kSmallPage);
  }
  const auto placed = heap_.take({size, alignment, effort, pool, request.zeroed}, zone);
  if (!placed) return placed.refusal();

  const Interval block = placed->range->addresses();
  if (zone == Zone::fine) freed_fine_bytes_ = saturating_subtract(freed_fine_bytes_, size);
  span.range = placed->range;
  span.size_class = size_class;
  span.uncached_size = request.size;
  span.kind = kind;
  span.trust = trust;
  span.wants_small_pages = request.huge_pages == HugePages::never;
  if (kind == nullptr) return placed->zeros;
  DensityTracker::count_take(*kind, block, trust);
  if (is_trusted) return placed->zeros;

  // A probe gets huge pages wherever it would have had them without us.
  if (size >= kSmallestAdvised && !span.wants_small_pages &&
      (request.huge_pages == HugePages::always || are_huge_pages_default_)) {
    advise_huge_pages(span);
  }
  return placed->zeros;
}

void LargeBlocks::give_back(Span& span) noexcept {
  Region& region = *span.range->region;
  const Interval block = span.range->addresses();
  if (span.has_huge_advice) withdraw_advice(region, block);
  if (region.zone == Zone::fine) freed_fine_bytes_ += block.size();
  if (span.kind == nullptr) return heap_.give_back(span.range);

  Density density = Density::unknown;
  if (span.is_probe() && budget_for(span).try_charge(kInspectionSeconds)) {
    density =
        measure_density({block.begin, block.begin + span.uncached_size}, span.kind->is_zeroed);
    // Each byte of credit is earned only once, so a dense probe need not be rationed.
    if (density == Density::dense && !span.wants_small_pages)
      budget_for(span).refund(2 * kInspectionSeconds);
  }
  // Clearing a block that is half written costs less than faulting that half in again.
  if (density == Density::partial && region.pool == zeroed_probe_pool_) density = Density::dense;
  // A block that may not have huge pages earns nothing, and leaves its pages to the next.
  if (density == Density::dense && span.wants_small_pages) density = Density::partial;
  DensityTracker::count_give_back(*span.kind, block, span.trust, density);
  heap_.give_back(span.range);
  if (density == Density::unknown || region.zone == Zone::fine) return;

  // The next block of a dense kind gets huge pages, so these would only tempt a sparse block.
  if (density == Density::dense || block.size() >= kAlwaysFresh ||
      (density == Density::sparse && region.pool == probe_pool_ &&
       heap_.pages().idle_bytes(probe_pool_) > kMostIdleProbeBytes)) {
    heap_.pages().discard(region, block);
  }
}

Refusal LargeBlocks::resize(Span& span, const Request& request) {
  Region& old_region = *span.range->region;
  const Interval old = span.range->addresses();
  // A block keeps its first kind, so that one that grows in steps earns for the next that does.
  DensityTracker::Kind* kind = span.kind;
  if (kind == nullptr && request.size > kLargestUntracked) return Refusal::would_grow;
  Trust trust = span.trust;
  if (const size_t added = saturating_subtract(request.size, old.size())) {
    const bool may_keep = trust == Trust::credit
                              ? DensityTracker::may_grow(*kind, added, request.size)
                              : added <= heap_.pages().idle_bytes(0) && request.size < kAlwaysFresh;
    if (!may_keep) trust = Trust::probe;
  }
  const bool is_probe = kind != nullptr && trust == Trust::probe && old_region.zone != Zone::fine;
  const size_t size = is_probe ? align_up(request.size, kSmallPage) : request.size;
  const Result<Range*> resized =
      heap_.resize(span.range, span.uncached_size,
                   {size, request.alignment, Effort::grow, is_probe ? probe_pool_of(*kind) : 0});
  if (!resized) return resized.refusal();

  const Interval block = (*resized)->addresses();
  const Interval vacated = block.begin == old.begin ? Interval{block.end, old.end} : old;
  if (!vacated.empty()) {
    if (span.has_huge_advice) withdraw_advice(old_region, vacated);
    reset_pages(span, old_region, vacated);
  }
  if (kind != nullptr) {
    DensityTracker::count_give_back(*kind, old, span.trust, Density::unknown);
    DensityTracker::count_take(*kind, block, trust);
  }
  // Pages that move take their advice with them.
  span.has_huge_advice |= old_region.huge_pages && is_probe;
  span.trust = trust;
  span.range = *resized;
  span.uncached_size = request.size;
  return Refusal::none;
}

void LargeBlocks::reset_pages(const Span& span, Region& region, Interval addresses) noexcept {
  if (addresses.size() >= kSmallestReset && budget_for(span).try_charge(kInspectionSeconds))
    heap_.pages().reset(region, addresses);
}

void LargeBlocks::advise_huge_pages(Span& span) noexcept {
  const Interval block = span.range->addresses();
  // As with NumPy's own advice, the first page stays small. Many buffers use only their start.
  const Interval pages = Interval{block.begin + 1, block.end}.inward(kHugePage);
  if (span.range->region->huge_pages || span.range->region->zone == Zone::fine || pages.empty() ||
      !heap_.pages().huge_pages())
    return;
  backend_.advise(pages, true);
  span.has_huge_advice = true;
}

void LargeBlocks::decommit_fine_holes() noexcept {
  heap_.decommit_holes(false, [](const Region& region) { return region.zone == Zone::fine; });
  freed_fine_bytes_ = 0;
}

void LargeBlocks::withdraw_advice(Region& region, Interval addresses) noexcept {
  const Interval pages = addresses.inward(host::page_size());
  if (!region.damaged && !pages.empty()) backend_.advise(pages, false);
}

Trust LargeBlocks::trust_for(DensityTracker::Kind& kind, const Request& request,
                             size_t size) const noexcept {
  if (request.huge_pages == HugePages::never) return Trust::probe;
  if (DensityTracker::may_trust(kind, size)) return Trust::credit;
  if (!DensityTracker::may_borrow(kind, size)) return Trust::probe;
  // glibc makes a recycled temporary resident to clear it, which is faster than faulting its pages.
  const bool glibc_would_clear = kind.is_zeroed && kind.has_freed;
  return glibc_would_clear || size <= heap_.pages().idle_bytes(0) ? Trust::borrowed : Trust::probe;
}

size_t LargeBlocks::probe_pool_of(const DensityTracker::Kind& kind) const noexcept {
  return kind.is_zeroed && !kind.is_large ? zeroed_probe_pool_ : probe_pool_;
}

TimeBudget& LargeBlocks::budget_for(const Span& span) noexcept {
  if (span.uncached_size >= kAlwaysFresh) return always_fresh_budget_;
  return span.is_probe() || (span.kind != nullptr && !span.kind->has_freed) ? probe_budget_
                                                                            : trusted_budget_;
}

}  // namespace allocator::core
