#pragma once

#include <cmath>

#include "kernels/columns.hpp"

namespace allocator::kernels::INSTRUCTION_SET {

/// Takes a row to mean 0 and variance 1. The mean is in two parts, since one float would be too
/// coarse where it is far larger than the deviation.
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

inline void layer_norm(const Team* team, const float* x, const float* scale, const float* bias,
                       float* y, int64_t rows, int64_t columns, double epsilon) {
  for_rows(team, rows, columns, [=](int64_t, int64_t offset) {
    const Standardizer standardize = standardizer_of(x + offset, columns, epsilon);
    for_lanes(0, columns, [=](auto at) {
      const Floats standard = standardize(at.load(x + offset));
      at.store(y + offset, multiply_add(standard, at.load(scale), bias ? at.load(bias) : Floats{}));
    });
  });
}

/// What each element of a row's gradient needs to know of the whole row.
struct RowGradient {
  Standardizer standardize;
  float mean;   ///< Of dy * scale.
  float trend;  ///< The mean of dy * scale * standardize(x).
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

inline void layer_norm_grad(const Team* team, const float* dy, const float* x, const float* scale,
                            float* dx, float* dscale, float* dbias, void* scratch, int64_t rows,
                            int64_t columns, double epsilon) {
  const Sheet sheet = Sheet::of_rows(rows, columns);
  clear_sums(sheet, scratch);
  for_items(team, sheet.bands, sheet.elements, [=](int64_t band) {
    const int64_t end = sheet.first_line(band + 1);
    for (int64_t first = sheet.first_line(band); first < end; first += kRunOfLines) {
      const int64_t last = std::min(first + kRunOfLines, end);
      RowGradient run[kRunOfLines];
      for (int64_t row = first; row < last; ++row) {
        const int64_t offset = row * columns;
        run[row - first] = row_gradient(dy + offset, x + offset, scale, columns, epsilon);
      }
      // These rows are in the cache by now, so a walk down their columns is cheap.
      for_lanes(0, columns, [&](auto at) {
        Floats for_scale{}, for_bias{};
        for (int64_t row = first; row < last; ++row) {
          const auto [standardize, mean, trend] = run[row - first];
          const int64_t offset = row * columns;
          const Floats gradient = at.load(dy + offset), standard = standardize(at.load(x + offset));
          const Floats rest = gradient * at.load(scale) - multiply_add(standard, trend, mean);
          at.store(dx + offset, rest * standardize.inverse_deviation);
          for_scale += gradient * standard;
          for_bias += gradient;
        }
        add_to_doubles(sheet.sums(scratch, band, 0) + at.index, for_scale);
        add_to_doubles(sheet.sums(scratch, band, 1) + at.index, for_bias);
      });
    }
  });
  std::copy_n(gather_sums(sheet, scratch, 0), columns, dscale);
  if (dbias) std::copy_n(gather_sums(sheet, scratch, 1), columns, dbias);
}

}  // namespace allocator::kernels::INSTRUCTION_SET
