#include "arena/host/density.hpp"

#include <algorithm>

#include "base/assert.hpp"
#include "base/sanitizers.hpp"
#include "device/host_pages.hpp"

namespace allocator::core {
namespace {

constexpr uint32_t kMostReplaced = 3;

/// Gives the `index`th of a series of pages. Steps of the golden ratio spread evenly, and cannot
/// fall in with the rows of an array.
Interval sample_page(Interval pages, uint32_t index) {
  const size_t size = host::page_size();
  const uintptr_t page = pages.begin + (pages.size() / size * (index * 0x9e3779b9u) >> 32) * size;
  return {page, page + size};
}

/// A few calls thus tell that a large block is untouched, where a full count would take many.
bool is_sample_absent(Interval pages) {
  bool is_absent = true;
  for (uint32_t i = 1; i <= 6 && is_absent; ++i)
    host::for_each_page(sample_page(pages, i),
                        [&](Interval, bool is_resident) { return is_absent = !is_resident; });
  return is_absent;
}

/// Estimates how many of the pages hold only zeros.
size_t count_zero_pages(Interval pages, size_t page_size) {
  constexpr size_t kSamples = 16;
  const size_t count = pages.size() / page_size;
  size_t zero = 0;
  for (uint32_t i = 1; i <= kSamples; ++i) {
    const Interval page = sample_page(pages, i);
    asan::unpoison(page);
    zero += host::holds_only_zeros(page);
    asan::poison(page);
  }
  return zero * count / kSamples;
}

}  // namespace

Density measure_density(Interval block, bool zeroed) noexcept {
  const size_t page_size = host::page_size();
  const Interval pages = block.inward(page_size);
  const size_t count = pages.size() / page_size;
  if (count == 0) return Density::dense;
  if (pages.size() >= kAlwaysFresh && is_sample_absent(pages)) return Density::sparse;
  size_t unwritten = 0;
  host::for_each_page(
      pages, [&](Interval, bool is_resident) { return (unwritten += !is_resident) <= count / 2; });
  if (zeroed && unwritten <= count / 2)
    unwritten = std::max(unwritten, count_zero_pages(pages, page_size));
  if (unwritten > count / 2) return Density::sparse;
  return unwritten > count / 8 ? Density::partial : Density::dense;
}

DensityTracker::Kind& DensityTracker::kind_of(const Request& request) {
  constexpr size_t kMostKinds = 16384;
  const bool is_large = request.size >= kAlwaysFresh;
  const CallSite call_site = call_site_.load(std::memory_order_relaxed);
  const auto key_for = [&](uint64_t site) {
    // The sizes at one site vary with the program's input, so they are grouped more widely: up to
    // 512 KiB, up to 4 MiB, up to kAlwaysFresh, and the rest.
    const uint64_t order = floor_log2(request.size);
    const uint64_t sizes = site == 0 ? order : (std::clamp<uint64_t>(order, 16, 25) - 16) / 3;
    static_assert(kMostClients <= 256 && kAlwaysFresh == 1 << 25);
    return site << 16 | static_cast<uint64_t>(request.client) << 8 | sizes << 1 | request.zeroed;
  };
  uint64_t key = key_for(call_site != nullptr ? call_site() : 0);
  Recent& recent = recent_[key * 0x9e3779b97f4a7c15 >> 58];
  if (recent.kind != nullptr && recent.key == key) return *recent.kind;
  if (kinds_.size() >= kMostKinds && kinds_.count(key) == 0) key = key_for(0);
  Kind& kind = kinds_[key];
  kind.is_zeroed = request.zeroed;
  kind.is_large = is_large;
  recent = {key, &kind};
  return kind;
}

bool DensityTracker::may_trust(Kind& kind, size_t size) noexcept {
  if (!may_grow(kind, size, size) || kind.probes_due != 0) return false;
  if (kind.suspect.empty()) return true;
  // While a sparse block of this kind lives, the next one may be as sparse.
  if (measure_density(kind.suspect, false) != Density::dense) return false;
  kind.suspect = {};
  return true;
}

bool DensityTracker::may_grow(const Kind& kind, size_t added, size_t size) noexcept {
  return kind.credit > 0 && static_cast<size_t>(kind.credit) + size / 4 >= added;
}

bool DensityTracker::may_borrow(const Kind& kind, size_t size) noexcept {
  return !kind.is_large && kind.live <= (kind.has_freed ? size : 0);
}

bool DensityTracker::would_glibc_clear(const Kind& kind, size_t size) noexcept {
  if (!kind.is_zeroed || kind.is_large || !kind.has_freed) return false;
  // glibc returns a large batch to the kernel, but not a few blocks that are replaced one by one.
  const bool is_replacement = kind.unmatched_frees != 0 && kind.unmatched_frees <= kMostReplaced;
  return is_replacement || may_borrow(kind, size) || kind.peak <= 16 * MiB;
}

void DensityTracker::count_take(Kind& kind, Interval block, Trust trust) noexcept {
  const bool is_trusted = trust == Trust::credit;
  kind.peak = std::max(kind.peak, kind.live += block.size());
  kind.unmatched_frees =
      kind.unmatched_frees <= kMostReplaced ? saturating_subtract(kind.unmatched_frees, 1) : 0;
  if (is_trusted) kind.credit -= static_cast<int64_t>(block.size());
  if (!kind.is_large) return;
  if (!is_trusted) {
    // A kind that keeps running out of credit may be earning it with dense blocks and spending it
    // on sparse ones. It gets more probes in a row each time, until one of them is a sparse block.
    constexpr uint8_t kMostShortfalls = 8;
    if (kind.probes_due != 0) --kind.probes_due;
    if (kind.was_trusted) kind.probes_due = kind.shortfalls += kind.shortfalls < kMostShortfalls;
    if (kind.suspect.empty()) kind.suspect = block;
  }
  kind.was_trusted = is_trusted;
}

void DensityTracker::count_give_back(Kind& kind, Interval block, Trust trust,
                                     Density density) noexcept {
  ALLOCATOR_ASSERT(kind.live >= block.size());
  const auto size = static_cast<int64_t>(block.size());
  kind.live -= block.size();
  kind.has_freed = true;
  ++kind.unmatched_frees;
  if (kind.suspect.begin == block.begin) kind.suspect = {};
  if (trust == Trust::credit || density == Density::dense)
    kind.credit = std::min(kind.credit + size, static_cast<int64_t>(kind.peak - kind.live));
}

}  // namespace allocator::core
