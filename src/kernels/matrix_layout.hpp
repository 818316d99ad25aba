/// How a sum down the columns of a matrix is divided up, and how its scratch memory is laid out.
/// Both depend on the shape alone, so that the result does not depend on the number of threads.
#pragma once

#include <algorithm>
#include <cstdint>

namespace allocator::kernels {

/// A cache line holds this many floats, and so does the widest vector.
constexpr int64_t kCacheLineFloats = 16;
/// A thread must get at least this many elements to repay the cost of waking it.
constexpr int64_t kGrainSize = 16 << 10;

constexpr int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

/// Returns the start of the first whole cache line in `scratch`.
inline double* aligned(void* scratch) {
  constexpr uintptr_t kMask = kCacheLineFloats * sizeof(float) - 1;
  return reinterpret_cast<double*>((reinterpret_cast<uintptr_t>(scratch) + kMask) & ~kMask);
}

/// A matrix viewed as lines of `width` elements. A line is one row, or several narrow rows side by
/// side; the last line may be short. Consecutive lines form blocks, which are summed independently.
struct MatrixLayout {
  /// For each position in a line, scratch holds kSums doubles per block, then kFactors floats.
  static constexpr int64_t kSums = 2, kFactors = 5;

  static MatrixLayout of_rows(int64_t rows, int64_t columns) { return {rows, columns, 1}; }

  /// Puts several narrow rows in each line, so that they fill whole vectors.
  static MatrixLayout packed(int64_t rows, int64_t columns) {
    return {rows, columns,
            columns > 0 && columns < 4 * kCacheLineFloats ? 4 * kCacheLineFloats / columns : 1};
  }

  int64_t first_line(int64_t block) const { return lines * block / blocks; }

  double* sums(void* scratch, int64_t block, int64_t which) const {
    return aligned(scratch) + (block * kSums + which) * stride;
  }

  float* factors(void* scratch, int64_t which) const {
    return reinterpret_cast<float*>(sums(scratch, blocks, 0)) + which * stride;
  }

  /// Stores `value` at every position in a line that belongs to `column`.
  void broadcast(float* factors, int64_t column, double value) const {
    for (int64_t at = column; at < width; at += columns) factors[at] = static_cast<float>(value);
  }

  int64_t scratch_bytes() const {
    return (blocks * kSums * sizeof(double) + kFactors * sizeof(float)) * stride +
           kCacheLineFloats * sizeof(float);
  }

  int64_t columns, elements, width, lines;
  int64_t stride;  ///< `width`, rounded up to at least one whole cache line.
  int64_t blocks;

 private:
  MatrixLayout(int64_t rows, int64_t columns, int64_t rows_in_line)
      : columns(columns),
        elements(rows * columns),
        width(rows_in_line * columns),
        lines(divide_up(rows, rows_in_line)),
        stride(std::max(divide_up(width, kCacheLineFloats) * kCacheLineFloats, kCacheLineFloats)) {
    constexpr int64_t kMaxBlocks = 64, kMinLines = 32, kMaxDoubles = 48 << 10;
    const int64_t wanted = std::min({kMaxBlocks, elements / (2 * kGrainSize), lines / kMinLines,
                                     kMaxDoubles / (kSums * stride)});
    blocks = std::max<int64_t>(wanted, 1);
  }
};

/// A sum of squares is divided into at most this many chunks, each with one double in scratch.
constexpr int64_t kMaxChunks = 128;

inline int64_t scratch_bytes(int64_t rows, int64_t columns) {
  constexpr int64_t kForChunks = kMaxChunks * sizeof(double) + kCacheLineFloats * sizeof(float);
  return std::max({MatrixLayout::of_rows(rows, columns).scratch_bytes(),
                   MatrixLayout::packed(rows, columns).scratch_bytes(), kForChunks});
}

}  // namespace allocator::kernels
