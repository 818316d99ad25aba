/// Parallel loops over a matrix, and sums down its columns. MatrixLayout defines lines and blocks.
#pragma once

#include "kernels/parallel.hpp"

namespace allocator::kernels::INSTRUCTION_SET {

/// This many lines are summed as floats, for speed, before their sum is added to a double.
constexpr int64_t kLinesPerRun = 8;
/// A wide matrix has too few blocks to occupy every thread, so each block is also divided into
/// panels of this many columns.
constexpr int64_t kPanel = 1024;

inline void clear_sums(const MatrixLayout& matrix, void* scratch) {
  std::fill(matrix.sums(scratch, 0, 0), matrix.sums(scratch, matrix.blocks, 0), 0.0);
}

/// Returns each column's total, by adding up the blocks and then the rows that share a line.
inline const double* gather_sums(const MatrixLayout& matrix, void* scratch, int64_t which) {
  double* totals = matrix.sums(scratch, 0, which);
  for (int64_t block = 1; block < matrix.blocks; ++block) {
    const double* sums = matrix.sums(scratch, block, which);
    for (int64_t at = 0; at < matrix.width; ++at) totals[at] += sums[at];
  }
  for (int64_t at = matrix.width - 1; at >= matrix.columns; --at) {
    totals[at - matrix.columns] += totals[at];
  }
  return totals;
}

/// Adds the terms of one panel, which starts at column `begin`, to the sums of its block.
template <size_t count, class Body>
void sum_panel(const MatrixLayout& matrix, void* scratch, int64_t block, int64_t begin,
               Body terms) {
  static_assert(count <= MatrixLayout::kSums);
  const int64_t end = std::min(begin + kPanel, matrix.width), last = matrix.first_line(block + 1);
  Terms<count> panel[kPanel / kLanes];
  const auto run = [&](auto at) -> Terms<count>& {
    return panel[static_cast<size_t>(at.index - begin) / kLanes];
  };
  for (int64_t first = matrix.first_line(block); first < last; first += kLinesPerRun) {
    for_vectors(begin, end, [&](auto at) { run(at) = {}; });
    // The loop goes line by line, because a walk down the columns would defeat the prefetcher.
    for (int64_t line = first; line < std::min(first + kLinesPerRun, last); ++line) {
      const int64_t offset = line * matrix.width;
      for_vectors(begin, std::min(end, matrix.elements - offset), [&](auto at) {
        const Terms<count> values = terms(offset, at);
        for (size_t i = 0; i < count; ++i) run(at)[i] += at.masked(values[i], 0);
      });
    }
    for_vectors(begin, end, [&](auto at) {
      for (size_t i = 0; i < count; ++i) {
        add_to_doubles(matrix.sums(scratch, block, i) + at.index, run(at)[i]);
      }
    });
  }
}

/// Returns, for each of the Terms that `terms(offset, at)` gives, its sum down each column.
template <size_t count, class Body>
std::array<const double*, count> sum_columns(const ThreadPool* pool, MatrixLayout matrix,
                                             void* scratch, Body terms) {
  const int64_t panels = divide_up(matrix.width, kPanel);
  clear_sums(matrix, scratch);
  for_items(pool, matrix.blocks * panels, matrix.elements, [=](int64_t item) {
    sum_panel<count>(matrix, scratch, item / panels, item % panels * kPanel, terms);
  });
  std::array<const double*, count> totals;
  for (size_t i = 0; i < count; ++i) totals[i] = gather_sums(matrix, scratch, i);
  return totals;
}

/// Calls `body(offset, at)` for each vector of each line.
template <class Body>
void for_lines(const ThreadPool* pool, MatrixLayout matrix, Body body) {
  for_rows(pool, matrix.lines, matrix.width, [=](int64_t, int64_t offset) {
    for_vectors(0, std::min(matrix.width, matrix.elements - offset),
                [&](auto at) { body(offset, at); });
  });
}

inline void column_sums(const ThreadPool* pool, const float* x, float* sums, void* scratch,
                        int64_t rows, int64_t columns) {
  const auto [totals] =
      sum_columns<1>(pool, MatrixLayout::packed(rows, columns), scratch,
                     [=](int64_t offset, auto at) { return Terms<1>{at.load(x + offset)}; });
  std::copy_n(totals, columns, sums);
}

}  // namespace allocator::kernels::INSTRUCTION_SET
