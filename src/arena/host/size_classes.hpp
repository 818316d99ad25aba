// Sizes that threads cache are rounded up to a class: multiples of 64 bytes up to 1 KiB, then eight
// to a doubling. A class's size is a multiple of every alignment that its requests are.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/size.hpp"

namespace allocator::core {

constexpr size_t kLargestCached = 512 * KiB;

/// Blocks up to this size share a slab; larger ones have a range to themselves.
constexpr size_t kLargestSmall = 16 * KiB;
constexpr size_t kSlabSize = 64 * KiB;

/// One less than `size` rounded up to `alignment`. For zero bytes it is beyond every class.
constexpr size_t last_byte(size_t size, size_t alignment) { return (size - 1) | (alignment - 1); }

constexpr unsigned class_of_last_byte(size_t last) {
  const unsigned shift = floor_log2(last | 512) - 3;
  return (shift - 6) * 8 + static_cast<unsigned>(last >> shift);
}

constexpr size_t class_size(unsigned size_class) {
  if (size_class < 8) return (size_class + 1) * 64;
  return size_t{size_class % 8 + 9} << (size_class / 8 + 5);
}

constexpr unsigned kSmallClasses = class_of_last_byte(kLargestSmall - 1) + 1;
constexpr unsigned kClasses = class_of_last_byte(kLargestCached - 1) + 1;
constexpr unsigned kUncached = kClasses;

static_assert(class_size(kSmallClasses - 1) == kLargestSmall);
static_assert(class_size(kClasses - 1) == kLargestCached);

/// A table of class_of_last_byte() for each 64 bytes. One load replaces six instructions.
inline constexpr auto kClassOfGrain = [] {
  std::array<uint8_t, kLargestCached / 64> classes{};
  for (size_t i = 0; i < classes.size(); ++i) classes[i] = class_of_last_byte(i * 64);
  return classes;
}();

/// A large alignment would round a block up to many times its size, so it gets no class.
constexpr unsigned class_for(size_t size, size_t alignment) {
  const size_t last = last_byte(size, alignment);
  return last < kLargestCached && alignment <= kLargestSmall ? class_of_last_byte(last) : kUncached;
}

}  // namespace allocator::core
