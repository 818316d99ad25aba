/// Softmax, and the loss that is built on it.
#pragma once

#include <cmath>

#include "kernels/maths.hpp"
#include "kernels/parallel.hpp"

namespace allocator::kernels::INSTRUCTION_SET {

enum SoftmaxKind { kPlain, kZeroForNan, kLogarithm };

/// Returns the logarithm of the sum of e^(x - peak).
ALLOCATOR_INLINE float log_sum_below(float peak, const float* x, int64_t columns) {
  const double total = sum(0, columns, [=](auto at) { return exp(at.load(x) - peak); });
  return static_cast<float>(std::log(total));
}

ALLOCATOR_INLINE void log_softmax_row(const float* x, float* y, int64_t columns) {
  const float peak = largest(x, columns), log_sum = log_sum_below(peak, x, columns);
  for_vectors(0, columns, [=](auto at) { at.store(y, at.load(x) - peak - log_sum); });
}

ALLOCATOR_INLINE void softmax_row(const float* x, float* y, int64_t columns, bool zero_for_nan) {
  const float peak = largest(x, columns);
  const double total = sum(0, columns, [=](auto at) {
    const Floats weight = exp(at.load(x) - peak);
    at.store(y, weight);
    return weight;
  });
  if (zero_for_nan && std::isnan(total)) {
    std::fill_n(y, columns, 0.0f);
    return;
  }
  const auto factor = static_cast<float>(1 / total);
  for_vectors(0, columns, [=](auto at) { at.store(y, at.load(y) * factor); });
}

inline void softmax(const ThreadPool* pool, const float* x, float* y, int64_t rows, int64_t columns,
                    int64_t kind) {
  for_rows(pool, rows, columns, [=](int64_t, int64_t offset) {
    if (kind == kLogarithm) return log_softmax_row(x + offset, y + offset, columns);
    softmax_row(x + offset, y + offset, columns, kind == kZeroForNan);
  });
}

inline void softmax_grad(const ThreadPool* pool, const float* dy, const float* y, float* dx,
                         int64_t rows, int64_t columns, int64_t kind) {
  for_rows(pool, rows, columns, [=](int64_t, int64_t begin) {
    const int64_t end = begin + columns;
    if (kind == kLogarithm) {
      const float total = sum(begin, end, [=](auto at) { return at.load(dy); });
      for_vectors(begin, end,
                  [=](auto at) { at.store(dx, at.load(dy) - exp(at.load(y)) * total); });
    } else {
      const float mean = sum(begin, end, [=](auto at) { return at.load(dy) * at.load(y); });
      for_vectors(begin, end, [=](auto at) { at.store(dx, (at.load(dy) - mean) * at.load(y)); });
    }
  });
}

inline void cross_entropy(const ThreadPool* pool, const float* logits, const int64_t* labels,
                          float* loss, float* log_sum, int64_t rows, int64_t columns) {
  for_rows(pool, rows, columns, [=](int64_t row, int64_t offset) {
    const float* x = logits + offset;
    const float peak = largest(x, columns), rest = log_sum_below(peak, x, columns);
    // The two large terms are subtracted first, so that rounding does not lose a small loss.
    loss[row] = peak - x[labels[row]] + rest;
    log_sum[row] = peak + rest;
  });
}

inline void cross_entropy_grad(const ThreadPool* pool, const float* dloss, const float* logits,
                               const int64_t* labels, const float* log_sum, float* dlogits,
                               int64_t rows, int64_t columns) {
  for_rows(pool, rows, columns, [=](int64_t row, int64_t offset) {
    const float weight = dloss[row], shift = log_sum[row];
    for_vectors(offset, offset + columns,
                [=](auto at) { at.store(dlogits, exp(at.load(logits) - shift) * weight); });
    dlogits[offset + labels[row]] -= weight;
  });
}

}  // namespace allocator::kernels::INSTRUCTION_SET
