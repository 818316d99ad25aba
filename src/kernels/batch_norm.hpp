#pragma once

#include <cmath>

#include "kernels/columns.hpp"

namespace allocator::kernels::INSTRUCTION_SET {

/// Estimates a column's mean from a few rows. The estimate is always finite, so that subtracting it
/// from an infinite element does not give NaN.
inline double estimate_mean(const float* column, int64_t rows, int64_t columns) {
  constexpr int64_t kSamples = 16;
  if (rows == 0) return 0;
  double total = 0;
  for (int64_t i = 0; i < kSamples; ++i) total += column[rows * i / kSamples * columns];
  return std::isfinite(total) ? total / kSamples : 0;
}

/// Sums the deviations from an estimate of the mean, which takes one pass. After a poor estimate
/// the variance is the difference of two large numbers, so a second pass uses the mean just found.
inline void batch_statistics(const ThreadPool* pool, const float* x, float* mean, float* variance,
                             void* scratch, int64_t rows, int64_t columns) {
  const MatrixLayout matrix = MatrixLayout::packed(rows, columns);
  float* guess = matrix.factors(scratch, 0);
  const auto try_guess = [&] {
    const auto [errors, squares] =
        sum_columns<2>(pool, matrix, scratch, [=](int64_t offset, auto at) {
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
      if (std::isfinite(error)) matrix.broadcast(guess, column, mean[column]);
    }
    return !poor;
  };
  for (int64_t column = 0; column < columns; ++column) {
    matrix.broadcast(guess, column, estimate_mean(x + column, rows, columns));
  }
  if (!try_guess()) try_guess();
}

inline double inverse_deviation(float variance, double epsilon) {
  return 1 / std::sqrt(variance + epsilon);
}

/// Computes batch norm without its ReLU, from factors stored for each position in a line. The
/// forward and backward kernels both use it, so that they agree on the sign of every output.
struct Normalizer {
  Normalizer(const MatrixLayout& matrix, void* scratch, const float* scale, const float* bias,
             const float* mean, const float* variance, double epsilon)
      : means(matrix.factors(scratch, 0)),
        gains(matrix.factors(scratch, 1)),
        biases(matrix.factors(scratch, 2)) {
    for (int64_t column = 0; column < matrix.columns; ++column) {
      matrix.broadcast(means, column, mean[column]);
      matrix.broadcast(gains, column, scale[column] * inverse_deviation(variance[column], epsilon));
      matrix.broadcast(biases, column, bias[column]);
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

inline void batch_norm(const ThreadPool* pool, const float* x, const float* scale,
                       const float* bias, const float* mean, const float* variance, float* y,
                       void* scratch, int64_t rows, int64_t columns, double epsilon, int64_t relu) {
  const MatrixLayout matrix = MatrixLayout::packed(rows, columns);
  const Normalizer norm(matrix, scratch, scale, bias, mean, variance, epsilon);
  const Floats lowest = splat(relu ? 0 : -kInfinity);
  for_lines(pool, matrix, [=](int64_t offset, auto at) {
    const Floats output = norm.output(x + offset, at);
    at.store(y + offset, output < lowest ? lowest : output);
  });
}

inline void batch_norm_grad(const ThreadPool* pool, const float* dy, const float* x,
                            const float* scale, const float* bias, const float* mean,
                            const float* variance, float* dx, float* dscale, float* dbias,
                            void* scratch, int64_t rows, int64_t columns, double epsilon,
                            int64_t relu, int64_t of_batch) {
  const MatrixLayout matrix = MatrixLayout::packed(rows, columns);
  const Normalizer norm(matrix, scratch, scale, bias, mean, variance, epsilon);
  const auto before_relu = [=](int64_t offset, auto at) {
    const Floats gradient = at.load(dy + offset);
    return relu ? where_positive(norm.output(x + offset, at), gradient) : gradient;
  };
  const auto [plain, weighted] =
      sum_columns<2>(pool, matrix, scratch, [=](int64_t offset, auto at) {
        const Floats gradient = before_relu(offset, at);
        return Terms<2>{gradient, gradient * norm.centered(x + offset, at)};
      });

  // When the statistics come from the batch, their gradients subtract from dy its least-squares
  // straight line in x. These arrays hold that line's intercept and slope for each column.
  float *intercepts = matrix.factors(scratch, 3), *slopes = matrix.factors(scratch, 4);
  for (int64_t column = 0; column < columns; ++column) {
    const double inverse = inverse_deviation(variance[column], epsilon);
    matrix.broadcast(intercepts, column, plain[column] / rows);
    matrix.broadcast(slopes, column, weighted[column] * inverse * inverse / rows);
    dscale[column] = rows ? static_cast<float>(weighted[column] * inverse) : 0;
    dbias[column] = static_cast<float>(plain[column]);
  }
  for_lines(pool, matrix, [=](int64_t offset, auto at) {
    Floats gradient = before_relu(offset, at);
    if (of_batch) {
      gradient -= multiply_add(norm.centered(x + offset, at), at.load(slopes), at.load(intercepts));
    }
    at.store(dx + offset, gradient * at.load(norm.gains));
  });
}

}  // namespace allocator::kernels::INSTRUCTION_SET
