/// SIMD vectors of the instruction set's full width, and loops over arrays in such vectors.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "base/compiler.hpp"

namespace allocator::kernels::INSTRUCTION_SET {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using EveryLane = std::make_integer_sequence<uint32_t, kLanes>;

ALLOCATOR_INLINE Floats splat(float value) { return value - Floats{}; }
ALLOCATOR_INLINE Floats splat(Floats values) { return values; }

template <uint32_t... lane>
constexpr Bits numbered(std::integer_sequence<uint32_t, lane...>) {
  return Bits{lane...};
}
constexpr Bits kLaneNumbers = numbered(EveryLane{});

// These operations use intrinsics, because the compiler does not reliably choose the instructions.
#if defined(__AVX512F__)
ALLOCATOR_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
ALLOCATOR_INLINE Floats sqrt(Floats x) { return _mm512_maskz_sqrt_ps(0xffff, x); }
ALLOCATOR_INLINE Floats load_first(uint32_t count, const float* from) {
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
}
ALLOCATOR_INLINE void store_first(uint32_t count, float* to, Floats values) {
  _mm512_mask_storeu_ps(to, (1u << count) - 1, values);
}
#elif defined(__AVX2__)
ALLOCATOR_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
ALLOCATOR_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
ALLOCATOR_INLINE Floats load_first(uint32_t count, const float* from) {
  return _mm256_maskload_ps(from, __m256i(kLaneNumbers < count));
}
ALLOCATOR_INLINE void store_first(uint32_t count, float* to, Floats values) {
  _mm256_maskstore_ps(to, __m256i(kLaneNumbers < count), values);
}
#else
ALLOCATOR_INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }
ALLOCATOR_INLINE Floats sqrt(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}
ALLOCATOR_INLINE Floats load_first(uint32_t count, const float* from) {
  return Floats{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}
ALLOCATOR_INLINE void store_first(uint32_t count, float* to, Floats values) {
  to[0] = values[0];
  if (count > 1) to[1] = values[1];
  if (count > 2) to[2] = values[2];
}
#endif

/// Returns a * b + c, where b and c are vectors or scalars. The compiler is told to fuse nothing
/// else, so that a formula gives the same bits wherever it is written.
template <class B, class C>
ALLOCATOR_INLINE Floats multiply_add(Floats a, B b, C c) {
  return fused(a, splat(b), splat(c));
}

/// Returns `values` in the lanes where `gate` is positive, and 0 in the others.
ALLOCATOR_INLINE Floats where_positive(Floats gate, Floats values) {
#ifdef __AVX512F__
  // Without this barrier, the compiler would mask the load of `values` with the gate, and the load
  // would then have to wait for the gate's cache miss.
  asm("" : "+v"(values));
#endif
  return gate > 0 ? values : Floats{};
}

ALLOCATOR_INLINE void add_to_doubles(double* to, Floats values) {
  using Doubles [[gnu::vector_size(8 * kLanes), gnu::aligned(8)]] = double;
  *reinterpret_cast<Doubles*>(to) += __builtin_convertvector(values, Doubles);
}

template <uint32_t distance, uint32_t... lane>
ALLOCATOR_INLINE Floats swap_lanes(Floats values, std::integer_sequence<uint32_t, lane...>) {
  return Floats{values[lane ^ distance]...};
}

template <uint32_t distance = kLanes / 2, class Combine>
ALLOCATOR_INLINE float reduce(Floats values, Combine combine) {
  if constexpr (distance == 0) {
    return values[0];
  } else {
    const Floats others = swap_lanes<distance>(values, EveryLane{});
    return reduce<distance / 2>(combine(values, others), combine);
  }
}

/// The position of one full vector, which a loop body applies to each of its arrays.
struct FullVector {
  using Unaligned [[gnu::aligned(4)]] = Floats;
  int64_t index;

  Floats load(const float* array) const {
    return *reinterpret_cast<const Unaligned*>(array + index);
  }
  void store(float* array, Floats values) const {
    *reinterpret_cast<Unaligned*>(array + index) = values;
  }
  Floats masked(Floats values, float) const { return values; }
};

/// The position of an array's last vector, of which only `count` lanes are inside the array.
/// `masked` replaces the other lanes with `rest`.
struct PartialVector {
  int64_t index;
  uint32_t count;

  Floats load(const float* array) const { return load_first(count, array + index); }
  void store(float* array, Floats values) const { store_first(count, array + index, values); }
  Floats masked(Floats values, float rest) const {
    return kLaneNumbers < count ? values : splat(rest);
  }
};

/// Calls `body` with each FullVector of [begin, end), then with a PartialVector for any remainder.
template <class Body>
ALLOCATOR_INLINE void for_vectors(int64_t begin, int64_t end, Body body) {
  for (; begin + kLanes <= end; begin += kLanes) body(FullVector{begin});
  if (begin < end) body(PartialVector{begin, static_cast<uint32_t>(end - begin)});
}

template <size_t count>
using Terms = std::array<Floats, count>;

/// Sums each of the Terms that `terms` gives over [begin, end). Only short runs are summed as
/// floats, so the error does not grow with the length.
template <size_t count, class Body>
ALLOCATOR_INLINE std::array<double, count> sum_each(int64_t begin, int64_t end, Body terms) {
  constexpr int64_t kRun = 16 * kLanes;
  std::array<double, count> totals{};
  for (; begin < end; begin += kRun) {
    Terms<count> run{};
    for_vectors(begin, std::min(begin + kRun, end), [&](auto at) {
      const Terms<count> values = terms(at);
      for (size_t i = 0; i < count; ++i) run[i] += at.masked(values[i], 0);
    });
    for (size_t i = 0; i < count; ++i) {
      totals[i] += reduce(run[i], [](Floats a, Floats b) { return a + b; });
    }
  }
  return totals;
}

template <class Body>
ALLOCATOR_INLINE double sum(int64_t begin, int64_t end, Body term) {
  return sum_each<1>(begin, end, [&](auto at) { return Terms<1>{term(at)}; })[0];
}

/// Returns the largest of `values`, ignoring NaN.
ALLOCATOR_INLINE float largest(const float* values, int64_t count) {
  const auto larger = [](Floats a, Floats b) { return b > a ? b : a; };
  Floats best = splat(-kInfinity);
  for_vectors(0, count,
              [&](auto at) { best = larger(best, at.masked(at.load(values), -kInfinity)); });
  return reduce(best, larger);
}

}  // namespace allocator::kernels::INSTRUCTION_SET
