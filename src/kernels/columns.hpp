/// Loops over a Sheet, and sums down its columns.
#pragma once

#include "kernels/team.hpp"

namespace allocator::kernels::INSTRUCTION_SET {

/// How many lines are summed as floats, in registers, before their sum joins the doubles.
constexpr int64_t kRunOfLines = 8;

/// Adds `terms(line, at)` of the lines [first, last) to a band's sums, at places [begin, end).
template <size_t count, class Body>
ALLOCATOR_INLINE void add_run(const Sheet& sheet, double* sums, int64_t first, int64_t last,
                              int64_t begin, int64_t end, Body terms) {
  static_assert(count <= Sheet::kSums);
  for_lanes(begin, end, [&](auto at) {
    Terms<count> run{};
    for (int64_t line = first; line < last; ++line) {
      const Terms<count> values = terms(line, at);
      for (size_t i = 0; i < count; ++i) run[i] += values[i];
    }
    for (size_t i = 0; i < count; ++i) {
      const Floats values = at.only(run[i], 0);
      double* to = sums + i * sheet.stride + at.index;
      for (int lane = 0; lane < kLanes; ++lane) to[lane] += values[lane];
    }
  });
}

inline void clear_sums(const Sheet& sheet, void* scratch) {
  std::fill(sheet.sums(scratch, 0, 0), sheet.sums(scratch, sheet.bands, 0), 0.0);
}

/// Adds up the bands, then the rows of a line. Returns each column's total.
inline const double* gather_sums(const Sheet& sheet, void* scratch, int64_t which) {
  double* totals = sheet.sums(scratch, 0, which);
  for (int64_t band = 1; band < sheet.bands; ++band) {
    const double* sums = sheet.sums(scratch, band, which);
    for (int64_t at = 0; at < sheet.width; ++at) totals[at] += sums[at];
  }
  for (int64_t at = sheet.width - 1; at >= sheet.columns; --at) {
    totals[at - sheet.columns] += totals[at];
  }
  return totals;
}

/// Returns, for each of the Terms that `terms(offset, at)` gives, its sum down each column.
template <size_t count, class Body>
std::array<const double*, count> sum_columns(const Team* team, Sheet sheet, void* scratch,
                                             Body terms) {
  // A wide sheet has few bands, so threads also take panels of columns.
  constexpr int64_t kPanel = 1024;
  const int64_t panels = divide_up(sheet.width, kPanel);
  clear_sums(sheet, scratch);
  for_items(team, sheet.bands * panels, sheet.elements, [=](int64_t item) {
    const int64_t band = item / panels, begin = item % panels * kPanel;
    const auto add = [&](int64_t first, int64_t last, int64_t width) {
      add_run<count>(sheet, sheet.sums(scratch, band, 0), first, last, begin,
                     std::min(begin + kPanel, width),
                     [&](int64_t line, auto at) { return terms(line * sheet.width, at); });
    };
    const int64_t end = sheet.first_line(band + 1);
    const int64_t whole = std::min(end, sheet.elements / sheet.width);
    for (int64_t line = sheet.first_line(band); line < whole; line += kRunOfLines) {
      add(line, std::min(line + kRunOfLines, whole), sheet.width);
    }
    if (whole < end) add(whole, end, sheet.elements % sheet.width);
  });
  std::array<const double*, count> totals;
  for (size_t i = 0; i < count; ++i) totals[i] = gather_sums(sheet, scratch, i);
  return totals;
}

/// Calls `body(offset, at)` for each vector of each line.
template <class Body>
void for_lines(const Team* team, Sheet sheet, Body body) {
  for_rows(team, sheet.lines, sheet.width, [=](int64_t, int64_t offset) {
    for_lanes(0, std::min(sheet.width, sheet.elements - offset),
              [&](auto at) { body(offset, at); });
  });
}

inline void column_sums(const Team* team, const float* x, float* sums, void* scratch, int64_t rows,
                        int64_t columns) {
  const auto [totals] =
      sum_columns<1>(team, Sheet::folded(rows, columns), scratch,
                     [=](int64_t offset, auto at) { return Terms<1>{at.load(x + offset)}; });
  std::copy_n(totals, columns, sums);
}

}  // namespace allocator::kernels::INSTRUCTION_SET
