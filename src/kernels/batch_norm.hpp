#pragma once

#include <cmath>

#include "kernels/columns.hpp"

namespace allocator::kernels::INSTRUCTION_SET {

/// From a few rows. Always finite, so that it can be taken from an infinity.
inline double guess_mean(const float* column, int64_t rows, int64_t columns) {
  constexpr int64_t kSamples = 16;
  if (rows == 0) return 0;
  double total = 0;
  for (int64_t i = 0; i < kSamples; ++i) total += column[rows * i / kSamples * columns];
  return std::isfinite(total) ? total / kSamples : 0;
}

/// Sums about a guess of the mean, which takes one pass. After a poor guess the variance is the
/// difference of two large numbers, so a second pass then starts from the mean that was found.
inline void batch_statistics(const Team* team, const float* x, float* mean, float* variance,
                             void* scratch, int64_t rows, int64_t columns) {
  const Sheet sheet = Sheet::folded(rows, columns);
  float* guess = sheet.factors(scratch, 0);
  const auto try_guess = [&] {
    const auto [errors, squares] =
        sum_columns<2>(team, sheet, scratch, [=](int64_t offset, auto at) {
          const Floats error = at.load(x + offset) - at.load(guess);
          return Terms<2>{error, error * error};
        });
    bool poor = false;
    for (int64_t column = 0; column < columns; ++column) {
      const double error = errors[column] / rows;
      const double spread = std::max(squares[column] / rows - error * error, 0.0);
      poor |= error * error > 4 * spread;
      mean[column] = static_cast<float>(guess[column] + error);
      variance[column] = static_cast<float>(spread);
      if (std::isfinite(error)) sheet.spread(guess, column, mean[column]);
    }
    return !poor;
  };
  for (int64_t column = 0; column < columns; ++column) {
    sheet.spread(guess, column, guess_mean(x + column, rows, columns));
  }
  if (!try_guess()) try_guess();
}

inline double inverse_deviation(float variance, double epsilon) {
  return 1 / std::sqrt(variance + epsilon);
}

/// Batch norm before its ReLU, with factors for each place in a line. Both directions use it, and
/// so agree on every sign.
struct Normalizer {
  Normalizer(const Sheet& sheet, void* scratch, const float* scale, const float* bias,
             const float* mean, const float* variance, double epsilon)
      : means(sheet.factors(scratch, 0)),
        gains(sheet.factors(scratch, 1)),
        biases(sheet.factors(scratch, 2)) {
    for (int64_t column = 0; column < sheet.columns; ++column) {
      sheet.spread(means, column, mean[column]);
      sheet.spread(gains, column, scale[column] * inverse_deviation(variance[column], epsilon));
      sheet.spread(biases, column, bias[column]);
    }
  }

  template <class At>
  Floats centered(const float* line, At at) const {
    return at.load(line) - at.load(means);
  }

  template <class At>
  Floats output(const float* line, At at) const {
    return multiply_add(centered(line, at), at.load(gains), at.load(biases));
  }

  float *means, *gains, *biases;
};

inline void batch_norm(const Team* team, const float* x, const float* scale, const float* bias,
                       const float* mean, const float* variance, float* y, void* scratch,
                       int64_t rows, int64_t columns, double epsilon, int64_t relu) {
  const Sheet sheet = Sheet::folded(rows, columns);
  const Normalizer norm(sheet, scratch, scale, bias, mean, variance, epsilon);
  const Floats lowest = splat(relu ? 0 : -kInfinity);
  for_lines(team, sheet, [=](int64_t offset, auto at) {
    const Floats output = norm.output(x + offset, at);
    at.store(y + offset, output < lowest ? lowest : output);
  });
}

inline void batch_norm_grad(const Team* team, const float* dy, const float* x, const float* scale,
                            const float* bias, const float* mean, const float* variance, float* dx,
                            float* dscale, float* dbias, void* scratch, int64_t rows,
                            int64_t columns, double epsilon, int64_t relu, int64_t of_batch) {
  const Sheet sheet = Sheet::folded(rows, columns);
  const Normalizer norm(sheet, scratch, scale, bias, mean, variance, epsilon);
  const auto before_relu = [=](int64_t offset, auto at) {
    const Floats gradient = at.load(dy + offset);
    return relu ? where_positive(norm.output(x + offset, at), gradient) : gradient;
  };
  const auto [plain, weighted] = sum_columns<2>(team, sheet, scratch, [=](int64_t offset, auto at) {
    const Floats gradient = before_relu(offset, at);
    return Terms<2>{gradient, gradient * norm.centered(x + offset, at)};
  });

  // The batch's own statistics take from the gradient its best straight line in x.
  float *levels = sheet.factors(scratch, 3), *trends = sheet.factors(scratch, 4);
  for (int64_t column = 0; column < columns; ++column) {
    const double inverse = inverse_deviation(variance[column], epsilon);
    sheet.spread(levels, column, plain[column] / rows);
    sheet.spread(trends, column, weighted[column] * inverse * inverse / rows);
    dscale[column] = rows ? static_cast<float>(weighted[column] * inverse) : 0;
    dbias[column] = static_cast<float>(plain[column]);
  }
  for_lines(team, sheet, [=](int64_t offset, auto at) {
    Floats gradient = before_relu(offset, at);
    if (of_batch) {
      gradient -= multiply_add(norm.centered(x + offset, at), at.load(trends), at.load(levels));
    }
    at.store(dx + offset, gradient * at.load(norm.gains));
  });
}

}  // namespace allocator::kernels::INSTRUCTION_SET
