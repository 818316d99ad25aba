#pragma once

#include <cmath>

#include "kernels/maths.hpp"
#include "kernels/parallel.hpp"

namespace allocator::kernels::INSTRUCTION_SET {

inline void erf(const ThreadPool* pool, const float* x, float* y, int64_t count) {
  for_elements(pool, count, [=](auto at) { at.store(y, error_function(at.load(x))); });
}

inline void erf_double(const ThreadPool* pool, const double* x, double* y, int64_t count) {
  for_items(pool, count, count, [=](int64_t i) { y[i] = std::erf(x[i]); });
}

/// GELU(x) = x * gate(x). Its gradient needs the gate's value, and x times the gate's derivative.
struct Gate {
  Floats value;
  Floats x_times_slope;
};

ALLOCATOR_INLINE Gate exact_gate(Floats x) {
  const auto [density, tail] = normal(x);
  return {x < 0 ? tail : 1 - tail, x * density};
}

/// The gate (1 + tanh(u)) / 2 is computed as sigmoid(2u), which avoids cancellation for negative u.
ALLOCATOR_INLINE Gate tanh_gate(Floats x) {
  constexpr float kLinear = 1.5957691216057308, kCubic = 1.5957691216057308 * 0.044715;
  const auto [value, slope] = sigmoid(x * multiply_add(x * x, kCubic, kLinear));
  return {value, x * slope * multiply_add(x * x, 3 * kCubic, kLinear)};
}

inline void gelu(const ThreadPool* pool, const float* x, float* y, int64_t count, int64_t by_tanh) {
  for_elements(pool, count, [=](auto at) {
    const Floats input = at.load(x);
    at.store(y, input * (by_tanh ? tanh_gate(input) : exact_gate(input)).value);
  });
}

inline void gelu_grad(const ThreadPool* pool, const float* dy, const float* x, float* dx,
                      int64_t count, int64_t by_tanh) {
  for_elements(pool, count, [=](auto at) {
    const Gate gate = by_tanh ? tanh_gate(at.load(x)) : exact_gate(at.load(x));
    at.store(dx, at.load(dy) * (gate.value + gate.x_times_slope));
  });
}

inline void relu_grad(const ThreadPool* pool, const float* dy, const float* y, float* dx,
                      int64_t count) {
  for_elements(pool, count,
               [=](auto at) { at.store(dx, where_positive(at.load(y), at.load(dy))); });
}

ALLOCATOR_INLINE Bits mix(Bits hash) {
  hash = (hash ^ hash >> 16) * 0x85ebca6b;
  hash = (hash ^ hash >> 13) * 0xc2b2ae35;
  return hash ^ hash >> 16;
}

inline void dropout(const ThreadPool* pool, const float* x, const uint32_t* key, float* y,
                    int64_t count, int64_t stream, int64_t threshold, double scale) {
  if (threshold > UINT32_MAX) {
    std::fill_n(y, count, 0.0f);
    return;
  }
  const uint32_t start = key[0], salt = key[1] ^ static_cast<uint32_t>(stream);
  const auto lowest = static_cast<uint32_t>(std::max<int64_t>(threshold, 0));
  const auto factor = static_cast<float>(scale);
  for_elements(pool, count, [=](auto at) {
    const Bits hash = mix(mix(kLaneNumbers + static_cast<uint32_t>(at.index + start)) ^ salt);
    const Floats kept = at.load(x) * factor;
    at.store(y, hash >= lowest ? kept : Floats{});
  });
}

}  // namespace allocator::kernels::INSTRUCTION_SET
