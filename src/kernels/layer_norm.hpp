#pragma once

#include <cmath>

#include "kernels/columns.hpp"

namespace allocator::kernels::INSTRUCTION_SET {

/// Scales a row to mean 0 and variance 1. The mean is stored as two floats, because one would be
/// too coarse where the mean is far larger than the deviation.
struct Standardizer {
  float rough_mean, rest_of_mean, inverse_deviation;

  Floats operator()(Floats x) const { return (x - rough_mean - rest_of_mean) * inverse_deviation; }
};

ALLOCATOR_INLINE Standardizer standardizer_of(const float* x, int64_t columns, double epsilon) {
  const double share = 1.0 / columns;
  const float rough_mean = share * sum(0, columns, [=](auto at) { return at.load(x); });
  const auto [errors, squares] = sum_each<2>(0, columns, [=](auto at) {
    const Floats error = at.load(x) - rough_mean;
    return Terms<2>{error, error * error};
  });
  const double rest = share * errors, variance = std::max(share * squares - rest * rest, 0.0);
  return {rough_mean, static_cast<float>(rest),
          static_cast<float>(1 / std::sqrt(variance + epsilon))};
}

inline void layer_norm(const ThreadPool* pool, const float* x, const float* scale,
                       const float* bias, float* y, int64_t rows, int64_t columns, double epsilon) {
  for_rows(pool, rows, columns, [=](int64_t, int64_t offset) {
    const Standardizer standardize = standardizer_of(x + offset, columns, epsilon);
    for_vectors(0, columns, [=](auto at) {
      const Floats standard = standardize(at.load(x + offset));
      at.store(y + offset, multiply_add(standard, at.load(scale), bias ? at.load(bias) : Floats{}));
    });
  });
}

/// The statistics of a whole row that each element of its gradient depends on.
struct RowGradient {
  Standardizer standardize;
  float mean;   ///< The mean of dy * scale.
  float slope;  ///< The mean of dy * scale * standardize(x).
};

ALLOCATOR_INLINE RowGradient row_gradient(const float* dy, const float* x, const float* scale,
                                          int64_t columns, double epsilon) {
  const Standardizer standardize = standardizer_of(x, columns, epsilon);
  const auto [plain, weighted] = sum_each<2>(0, columns, [=](auto at) {
    const Floats scaled = at.load(dy) * at.load(scale);
    return Terms<2>{scaled, scaled * standardize(at.load(x))};
  });
  return {standardize, static_cast<float>(plain / columns), static_cast<float>(weighted / columns)};
}

inline void layer_norm_grad(const ThreadPool* pool, const float* dy, const float* x,
                            const float* scale, float* dx, float* dscale, float* dbias,
                            void* scratch, int64_t rows, int64_t columns, double epsilon) {
  const MatrixLayout matrix = MatrixLayout::of_rows(rows, columns);
  clear_sums(matrix, scratch);
  for_items(pool, matrix.blocks, matrix.elements, [=](int64_t block) {
    const int64_t end = matrix.first_line(block + 1);
    for (int64_t first = matrix.first_line(block); first < end; first += kLinesPerRun) {
      const int64_t last = std::min(first + kLinesPerRun, end);
      RowGradient run[kLinesPerRun];
      for (int64_t row = first; row < last; ++row) {
        const int64_t offset = row * columns;
        run[row - first] = row_gradient(dy + offset, x + offset, scale, columns, epsilon);
      }
      // These rows are in the cache by now, so a walk down their columns is cheap.
      for_vectors(0, columns, [&](auto at) {
        Floats for_scale{}, for_bias{};
        for (int64_t row = first; row < last; ++row) {
          const auto [standardize, mean, slope] = run[row - first];
          const int64_t offset = row * columns;
          const Floats gradient = at.load(dy + offset), standard = standardize(at.load(x + offset));
          const Floats rest = gradient * at.load(scale) - multiply_add(standard, slope, mean);
          at.store(dx + offset, rest * standardize.inverse_deviation);
          for_scale += gradient * standard;
          for_bias += gradient;
        }
        add_to_doubles(matrix.sums(scratch, block, 0) + at.index, for_scale);
        add_to_doubles(matrix.sums(scratch, block, 1) + at.index, for_bias);
      });
    }
  });
  std::copy_n(gather_sums(matrix, scratch, 0), columns, dscale);
  if (dbias) std::copy_n(gather_sums(matrix, scratch, 1), columns, dbias);
}

}  // namespace allocator::kernels::INSTRUCTION_SET
