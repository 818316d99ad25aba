/// Elementary functions of vectors. They are accurate to a few ULP, and propagate NaN.
/// The polynomials are minimax fits of the relative error, over the ranges given.
#pragma once

#include "kernels/simd.hpp"

namespace allocator::kernels::INSTRUCTION_SET {

constexpr uint32_t kSignBit = 0x80000000;

ALLOCATOR_INLINE Floats abs(Floats x) { return Floats(Bits(x) & ~kSignBit); }

/// The highest power's coefficient comes first.
template <class... Rest>
ALLOCATOR_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  Floats value = splat(first);
  ((value = multiply_add(value, x, rest)), ...);
  return value;
}

/// Returns e^(x + extra) for x up to 88. `extra` is a small correction that x has too few bits to
/// hold. Results close to subnormal become 0, because subnormal numbers slow down later arithmetic.
ALLOCATOR_INLINE Floats exp(Floats x, Floats extra = splat(-0.0f)) {
  constexpr float kLowest = -87, kLog2E = 1.44269504f;
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  // Adding kRounder rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;

  const auto underflows = x < kLowest;
  x = underflows ? Floats{} : x;
  const Floats rounded = multiply_add(x, kLog2E, kRounder);
  const Floats twos = rounded - kRounder;
  const Floats rest = multiply_add(twos, -kLn2Low, multiply_add(twos, -kLn2High, x)) + extra;
  const Floats near_one =  // rest is in [-0.35, 0.35]
      polynomial(rest, 0.0013901527f, 0.008363733f, 0.04166686f, 0.16666573f, 0.5f, 1.0f, 1.0f);
  return underflows ? Floats{} : near_one * Floats(Bits(rounded) << 23);
}

/// The standard normal distribution at one point x.
struct Normal {
  Floats density;
  Floats tail;  ///< The probability of exceeding |x|.
};

ALLOCATOR_INLINE Normal normal(Floats x) {
  constexpr float kFarthest = 14, kPeak = 0.39894228f;
  const Floats distance = abs(x) > kFarthest ? splat(kFarthest) : abs(x);
  // exp would magnify the rounding error of x * x. The square of x's upper bits is exact, so the
  // remainder is passed separately.
  const Floats upper = Floats(Bits(distance) & 0xfffff000);
  const Floats gaussian =
      exp(-0.5f * upper * upper, 0.5f * (upper - distance) * (upper + distance));
  const Floats t = 1 / multiply_add(distance, 0.28125f, 1.0f);
  const Floats ratio =  // tail / gaussian / t, up to kFarthest
      polynomial(t, 0.021821065f, -0.07741116f, 0.057122756f, 0.03160257f, 0.0469545f, 0.09429653f,
                 0.10088911f, 0.11254097f, 0.11218369f);
  return {gaussian * kPeak, gaussian * t * ratio};
}

ALLOCATOR_INLINE Floats error_function(Floats x) {
  const Floats near =  // |x| up to 1
      x * polynomial(x * x, 7.853858e-05f, -0.00080101925f, 0.0051883277f, -0.026853811f,
                     0.112835854f, -0.37612626f, 1.1283791f);
  const Floats far = multiply_add(normal(x * 1.41421356f).tail, -2.0f, 1.0f);
  return abs(x) < 1 ? near : Floats(Bits(far) | (Bits(x) & kSignBit));
}

struct Sigmoid {
  Floats value;
  Floats slope;
};

ALLOCATOR_INLINE Sigmoid sigmoid(Floats x) {
  const Floats odds = exp(-abs(x));
  const Floats upper = 1 / (1 + odds);
  const Floats lower = odds * upper;
  return {x < 0 ? lower : upper, lower * upper};
}

}  // namespace allocator::kernels::INSTRUCTION_SET
