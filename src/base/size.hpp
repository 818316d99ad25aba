#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace allocator::core {

constexpr size_t KiB = 1024;
constexpr size_t MiB = 1024 * KiB;
constexpr size_t GiB = 1024 * MiB;

/// No process has this many addresses. Sizes are checked against it once, on entry, so that sums
/// of a few sizes cannot overflow afterwards.
constexpr size_t kAddressSpace = size_t{1} << 48;

constexpr size_t align_down(size_t value, size_t alignment) { return value & ~(alignment - 1); }
constexpr size_t align_up(size_t value, size_t alignment) {
  return align_down(value + alignment - 1, alignment);
}
constexpr size_t saturating_subtract(size_t a, size_t b) { return a > b ? a - b : 0; }
constexpr unsigned floor_log2(size_t value) { return 63 ^ __builtin_clzll(value); }

/// The half-open interval [begin, end), of addresses or of page numbers.
struct Interval {
  size_t begin = 0;
  size_t end = 0;

  constexpr bool empty() const { return begin >= end; }
  constexpr size_t size() const { return saturating_subtract(end, begin); }
  constexpr bool contains(Interval other) const { return begin <= other.begin && other.end <= end; }
  /// The largest part whose two ends are multiples of `alignment`.
  constexpr Interval inward(size_t alignment) const {
    return {align_up(begin, alignment), align_down(end, alignment)};
  }
  constexpr Interval within(Interval other) const {
    return {begin > other.begin ? begin : other.begin, end < other.end ? end : other.end};
  }
};

inline void* as_pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }
inline uintptr_t as_address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

/// "512 B", "7.8 GiB".
std::string format_size(size_t bytes);
std::string format_address(uintptr_t address);

}  // namespace allocator::core
