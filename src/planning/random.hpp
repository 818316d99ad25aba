// Random numbers and logarithms use integers only, so that every machine makes the same plan.
#pragma once

#include <cstdint>

#include "base/size.hpp"

namespace allocator::core::planning {

/// The finaliser of SplitMix64.
constexpr uint64_t mix_bits(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

class Random {
 public:
  explicit Random(uint64_t seed = 0) : state_(seed) {}
  uint64_t next() { return mix_bits(state_ += 0x9e3779b97f4a7c15); }
  uint32_t below(uint32_t bound) { return static_cast<uint32_t>((next() >> 32) * bound >> 32); }

 private:
  uint64_t state_;
};

/// rough_log2() grows by this much when its argument doubles.
constexpr uint32_t kLog2Unit = 1 << 16;

/// A fixed-point log2 that is exact at powers of two and linear between them. `value` is not zero.
constexpr uint32_t rough_log2(uint64_t value) {
  const unsigned whole = floor_log2(value);
  return whole * kLog2Unit + static_cast<uint32_t>(value << (63 - whole) >> 47) % kLog2Unit;
}

}  // namespace allocator::core::planning
