#include "arena/heap.hpp"

#include <algorithm>
#include <new>
#include <utility>

#include "arena/address_map.hpp"
#include "base/error.hpp"
#include "base/sanitizers.hpp"

namespace allocator::core {
namespace {

constexpr size_t kLargestFine = 32 * KiB;
constexpr size_t kSmallestLarge = 256 * KiB;

size_t rounded(const Request& request) { return align_up(request.size, Ranges::kGrain); }

}  // namespace

Heap::Heap(Backend& backend, Interval given)
    : backend_(backend),
      placement_(backend.capabilities().placement),
      is_given_(given.begin != 0),
      pages_(backend) {
  add_pool();
  if (!is_given_) return;
  const size_t alignment = backend.capabilities().alignment;
  given = {align_up(given.begin, alignment), align_down(given.end, alignment)};
  if (given.empty())
    reject("the region has no room for a block aligned to " + std::to_string(alignment));
  Region* region = pages_.add_given_region(given);
  region->first_range = ranges_of(*region).add(region, given);
}

Zone Heap::zone_for(size_t size, Effort effort) const noexcept {
  if (placement_ == Placement::device_pages || is_given_) return Zone::large;
  if (placement_ == Placement::whole_regions)
    return size <= kHugePage / 2 ? Zone::medium : Zone::large;
  if (size <= kLargestFine || effort == Effort::squeeze || pages_.stays_tiny_with(size)) {
    return Zone::fine;
  }
  return size < kSmallestLarge ? Zone::medium : Zone::large;
}

Range* Heap::take(Request& request, Zone zone) {
  Range* range = place(request, zone, request.alignment, 0);
  if (range == nullptr || pages_.occupy(*range->region, range->addresses(), request)) return range;
  give_back(range);
  return nullptr;
}

void Heap::give_back(Range* range) noexcept {
  Region& region = *range->region;
  const Interval addresses = range->addresses();
  pages_.vacate(region, addresses, ranges_of(region).give_back(range)->addresses());
}

bool Heap::resize(Range* range, Request& request) {
  Region& region = *range->region;
  Ranges& ranges = ranges_of(region);
  const auto shrink = [&](size_t size) {
    const Interval tail{range->address + size, range->address + range->size};
    pages_.vacate(region, tail, ranges.shrink(range, size)->addresses());
  };
  const size_t old_size = range->size;
  const size_t new_size = rounded(request);
  if (new_size < old_size) shrink(new_size);
  if (new_size <= old_size) return true;

  // Fine pages cannot move, so a block leaves them while it is still cheap to copy.
  if (region.zone == Zone::fine && !pages_.stays_tiny_with(new_size - old_size)) return false;
  if (region.damaged || !ranges.grow(range, new_size)) return false;
  if (pages_.occupy(region, {range->address + old_size, range->address + new_size}, request)) {
    return true;
  }
  shrink(old_size);
  return false;
}

Range* Heap::relocate(Range* range, size_t kept, Request& request) {
  const uintptr_t from = range->address;
  const Interval whole{align_up(from, kHugePage), align_down(from + kept, kHugePage)};
  if (range->region->zone == Zone::fine || whole.empty() ||
      !pages_.can_move(whole.size() / kHugePage)) {
    return nullptr;
  }
  // At the same place within a page, so that whole pages line up.
  Range* larger = place(request, Zone::large, kHugePage, from % kHugePage);
  if (larger == nullptr) return nullptr;

  Region& region = *larger->region;
  const Interval head{larger->address, larger->address + (whole.begin - from)};
  const Interval tail{head.end + whole.size(), larger->addresses().end};
  if (!(head.empty() || pages_.occupy(region, head, request)) ||
      !pages_.occupy(region, tail, request) ||
      !pages_.transplant(*range->region, whole, region, head.end)) {
    give_back(larger);
    return nullptr;
  }
  asan::unpoison({head.begin, head.begin + kept});
  backend_.copy(head.begin, from, head.size(), request.stream);
  backend_.copy(tail.begin, whole.end, from + kept - whole.end, request.stream);
  give_back(range);
  return larger;
}

void Heap::release_idle(bool only_aged) noexcept {
  pages_.release_idle(only_aged);
  for (size_t i = pages_.regions().size(); i-- > 0;) {
    Region* region = pages_.regions()[i].get();
    Range* first = region->first_range;
    if (!first->is_hole || first->after != nullptr || region->given) continue;
    if (only_aged && region->count(&PageBits::backed, region->open_pages()) != 0) continue;
    ranges_of(*region).remove(first);
    pages_.remove_region(region);
  }
}

void Heap::hollow_out(bool only_aged) noexcept {
  for (const auto& region : pages_.regions()) {
    if (region->zone == Zone::fine) continue;
    for (const Range* range = region->first_range; range != nullptr; range = range->after) {
      if (range->is_hole) pages_.hollow_out(*region, range->addresses(), only_aged);
    }
  }
}

/// Whether a small block is about to be the only thing that keeps a large region from being
/// released.
bool Heap::would_pin_a_region(const Range& range, Effort effort) const noexcept {
  if (placement_ != Placement::whole_regions || is_given_ || effort == Effort::squeeze)
    return false;
  const Range* rest = range.after;
  const bool is_alone =
      range.before == nullptr && rest != nullptr && rest->is_hole && rest->after == nullptr;
  return is_alone && rest->size > std::max(4 * range.size, 16 * MiB);
}

Range* Heap::place(Request& request, Zone zone, size_t alignment, size_t phase) {
  Ranges& ranges = ranges_of(request.pool, zone);
  for (;;) {
    Range* range = ranges.take(rounded(request), alignment, phase);
    if (range != nullptr && would_pin_a_region(*range, request.effort)) {
      ranges.give_back(std::exchange(range, nullptr));
    }
    if (range != nullptr) {
      if (!range->region->damaged) return range;
      ranges.set_aside(ranges.give_back(range));
    } else if (request.effort == Effort::reuse) {
      request.refusal = Refusal::would_grow;
      return nullptr;
    } else if (!extend(request, zone, alignment)) {
      return nullptr;
    }
  }
}

Region* Heap::add_paged_region(Zone zone, size_t block_size) {
  const size_t size = align_up(block_size, kHugePage);
  // Where addresses are scarce, a whole number of such blocks, so that no tail is wasted.
  const size_t least = zone == Zone::large ? 32 * MiB : 8 * MiB;
  size_t roomy = align_up((least + block_size - 1) / block_size * block_size, kHugePage);
  if (!backend_.capabilities().scarce_addresses) {
    // Few, roomy regions merge their holes best, and leave blocks space to grow in place.
    roomy = zone == Zone::large ? 1 * GiB : 64 * MiB;
    for (const auto& region : pages_.regions()) {
      if (region->zone == zone) roomy += region->addresses.size();
    }
    roomy = std::min(std::max(roomy, 4 * size), 256 * GiB);
  }
  Region* region = roomy > size ? pages_.add_region(roomy, size, zone) : nullptr;
  return region != nullptr ? region : pages_.add_region(size, size, zone);
}

/// Sized to the request, so that it can go as soon as that block does. Only small blocks share.
Region* Heap::add_whole_region(Request& request, Zone zone, size_t block_size) {
  size_t size = align_up(block_size, backend_.capabilities().fine_page);
  if (zone == Zone::medium && request.effort != Effort::squeeze) size = std::max(size, kHugePage);
  if (!is_given_ && size <= pages_.limit() - pages_.reserved_bytes())
    return pages_.add_region(size, size, zone);
  request.refusal = Refusal::limit;
  return nullptr;
}

bool Heap::extend(Request& request, Zone zone, size_t alignment) {
  const size_t block_size = rounded(request) + alignment - Ranges::kGrain;
  request.refusal = Refusal::system;
  Region* region = placement_ == Placement::whole_regions
                       ? add_whole_region(request, zone, block_size)
                       : add_paged_region(zone, block_size);
  if (region == nullptr) return false;
  request.refusal = Refusal::none;
  region->pool = request.pool;
  try {
    if (placement_ == Placement::host_pages && !AddressMap::prepare(region->addresses))
      throw std::bad_alloc();
    region->first_range = ranges_of(*region).add(region, region->addresses);
  } catch (...) {
    pages_.remove_region(region);
    throw;
  }
  return true;
}

}  // namespace allocator::core
