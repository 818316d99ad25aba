/// How sums down columns are cut up, and their scratch. Both follow from the shape alone.
#pragma once

#include <algorithm>
#include <cstdint>

namespace allocator::kernels {

/// The floats in a cache line, and in the widest vector.
constexpr int64_t kLine = 16;
constexpr int64_t kElementsWorthAThread = 16 << 10;

constexpr int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

/// Where the first whole cache line of `scratch` starts.
inline double* aligned(void* scratch) {
  constexpr uintptr_t kMask = kLine * sizeof(float) - 1;
  return reinterpret_cast<double*>((reinterpret_cast<uintptr_t>(scratch) + kMask) & ~kMask);
}

/// A matrix seen as lines of `width` elements, each of one row or more; the last may be short.
/// The lines are cut into bands, which are summed apart.
struct Sheet {
  /// What scratch holds for each place in a line: doubles for each band, then floats.
  static constexpr int64_t kSums = 2, kFactors = 5;

  static Sheet of_rows(int64_t rows, int64_t columns) { return {rows, columns, 1}; }

  /// With narrow rows side by side, so that they fill vectors.
  static Sheet folded(int64_t rows, int64_t columns) {
    return {rows, columns, columns > 0 && columns < 4 * kLine ? 4 * kLine / columns : 1};
  }

  int64_t first_line(int64_t band) const { return lines * band / bands; }

  double* sums(void* scratch, int64_t band, int64_t which) const {
    return aligned(scratch) + (band * kSums + which) * stride;
  }

  float* factors(void* scratch, int64_t which) const {
    return reinterpret_cast<float*>(sums(scratch, bands, 0)) + which * stride;
  }

  /// Gives a column's factor to each of its places in a line.
  void spread(float* factors, int64_t column, double value) const {
    for (int64_t at = column; at < width; at += columns) factors[at] = static_cast<float>(value);
  }

  int64_t scratch_bytes() const {
    return (bands * kSums * sizeof(double) + kFactors * sizeof(float)) * stride +
           kLine * sizeof(float);
  }

  int64_t columns, elements, width, lines;
  int64_t stride;  ///< The width in whole cache lines' worth, and never 0.
  int64_t bands;

 private:
  Sheet(int64_t rows, int64_t columns, int64_t rows_in_line)
      : columns(columns),
        elements(rows * columns),
        width(rows_in_line * columns),
        lines(divide_up(rows, rows_in_line)),
        stride(std::max(divide_up(width, kLine) * kLine, kLine)) {
    constexpr int64_t kMostBands = 64, kFewestLines = 32, kMostDoubles = 48 << 10;
    const int64_t wanted = std::min({kMostBands, elements / (2 * kElementsWorthAThread),
                                     lines / kFewestLines, kMostDoubles / (kSums * stride)});
    bands = std::max<int64_t>(wanted, 1);
  }
};

/// The pieces of a sum of squares, each with a double in scratch.
constexpr int64_t kMostPieces = 128;

inline int64_t scratch_bytes(int64_t rows, int64_t columns) {
  constexpr int64_t kForPieces = kMostPieces * sizeof(double) + kLine * sizeof(float);
  return std::max({Sheet::of_rows(rows, columns).scratch_bytes(),
                   Sheet::folded(rows, columns).scratch_bytes(), kForPieces});
}

}  // namespace allocator::kernels
