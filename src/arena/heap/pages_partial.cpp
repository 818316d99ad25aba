// A partial page has a block in one part, and no memory behind the rest. Without partial pages, a
// few survivors among many freed blocks would keep all their pages.
#include <algorithm>
#include <new>

#include "arena/heap/pages.hpp"

namespace allocator::core {
namespace {

/// The bits of the parts of the page at `page` that `addresses` covers. Both ends are whole parts.
uint32_t parts_of(Interval page, size_t part_size, Interval addresses) {
  const Interval within = addresses.within(page);
  const uint64_t ones = (uint64_t{1} << within.size() / part_size) - 1;
  return static_cast<uint32_t>(ones << (within.begin - page.begin) / part_size % 32);
}

size_t bytes_of(uint32_t parts, size_t part_size) { return part_size * __builtin_popcount(parts); }

}  // namespace

size_t Pages::part_size(const Region& region) const noexcept {
  return std::max(region.page_size / 32, capabilities_.least_part);
}

void Pages::decommit_parts(Region& region, Interval hole, bool only_aged) noexcept {
  hole = hole.inward(part_size(region));
  if (hole.empty() || region.damaged || capabilities_.least_part == 0) return;
  const Interval touched = region.pages_touched(hole);
  for (const size_t page : {touched.begin, touched.end - 1}) {
    if (!region.test(&PageBits::used, page)) continue;
    if (only_aged && !region.test(&PageBits::aged, page)) continue;
    try {
      decommit_part(region, page, hole.within(region.addresses_of({page, page + 1})));
    } catch (const std::bad_alloc&) {  // The page stays whole.
    }
  }
}

void Pages::decommit_part(Region& region, size_t page, Interval addresses) {
  const uintptr_t start = region.address_of(page);
  uint32_t& decommitted = decommitted_parts_[start];
  if (!region.test(&PageBits::partial, page)) {
    region.set(&PageBits::partial, {page, page + 1});
    // Without this advice, khugepaged would refill the part that we release. The advice splits the
    // mapping, so it counts against vm.max_map_count.
    if (region.huge_pages && can_move(1)) {
      backend_.advise({start, start + kHugePage}, false);
      mark_remapped(region, page);
    }
  }
  const uint32_t fresh =
      parts_of({start, start + region.page_size}, part_size(region), addresses) & ~decommitted;
  if (fresh == 0 || !backend_.unmap(addresses)) return;
  decommitted |= fresh;
  decommitted_bytes_ += bytes_of(fresh, part_size(region));
  released_ += bytes_of(fresh, part_size(region));
}

bool Pages::recommit_parts(Region& region, Interval addresses) noexcept {
  const size_t part = part_size(region);
  addresses = {align_down(addresses.begin, part), align_up(addresses.end, part)};
  const Interval touched = region.pages_touched(addresses);
  bool fits = true;
  region.for_each_run(
      touched, [](const PageBits& bits) { return bits.partial; },
      [&](Interval run) {
        for (size_t page = run.begin; page < run.end && fits; ++page) {
          uint32_t& decommitted = decommitted_parts_.find(region.address_of(page))->second;
          const uint32_t needed =
              decommitted & parts_of(region.addresses_of({page, page + 1}), part, addresses);
          fits = reserved_bytes() + bytes_of(needed, part) <= limit_;
          if (!fits) return;
          decommitted &= ~needed;
          decommitted_bytes_ -= bytes_of(needed, part);
          if (region.huge_pages) needless_decommits_ += bytes_of(needed, part);
        }
      });
  peak_reserved_ = std::max(peak_reserved_, reserved_bytes());
  return fits;
}

size_t Pages::forget_partial(Region& region, Interval pages) noexcept {
  const size_t before = decommitted_bytes_;
  region.for_each_run(
      pages, [](const PageBits& bits) { return bits.partial; },
      [&](Interval run) {
        for (size_t page = run.begin; page < run.end; ++page) {
          decommitted_bytes_ -= bytes_of(
              decommitted_parts_.extract(region.address_of(page)).mapped(), part_size(region));
        }
        region.clear(&PageBits::partial, run);
        if (region.huge_pages) advise(region, region.addresses_of(run));
      });
  if (region.huge_pages) needless_decommits_ += before - decommitted_bytes_;
  return before - decommitted_bytes_;
}

}  // namespace allocator::core
