/// Loops over a Sheet, and sums down its columns.
#pragma once

#include "kernels/team.hpp"

namespace allocator::kernels::INSTRUCTION_SET {

/// How many lines are summed as floats before their sum joins the doubles.
constexpr int64_t kRunOfLines = 8;
/// A wide sheet has few bands, so threads also take panels of this many columns.
constexpr int64_t kPanel = 1024;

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

/// Adds the terms of a band's panel, which starts at `begin`, to that band's sums.
template <size_t count, class Body>
void sum_panel(const Sheet& sheet, void* scratch, int64_t band, int64_t begin, Body terms) {
  static_assert(count <= Sheet::kSums);
  const int64_t end = std::min(begin + kPanel, sheet.width), last = sheet.first_line(band + 1);
  Terms<count> panel[kPanel / kLanes];
  const auto run = [&](auto at) -> Terms<count>& {
    return panel[static_cast<size_t>(at.index - begin) / kLanes];
  };
  for (int64_t first = sheet.first_line(band); first < last; first += kRunOfLines) {
    for_lanes(begin, end, [&](auto at) { run(at) = {}; });
    // Line by line, since a walk down the columns would defeat the prefetcher.
    for (int64_t line = first; line < std::min(first + kRunOfLines, last); ++line) {
      const int64_t offset = line * sheet.width;
      for_lanes(begin, std::min(end, sheet.elements - offset), [&](auto at) {
        const Terms<count> values = terms(offset, at);
        for (size_t i = 0; i < count; ++i) run(at)[i] += at.only(values[i], 0);
      });
    }
    for_lanes(begin, end, [&](auto at) {
      for (size_t i = 0; i < count; ++i) {
        add_to_doubles(sheet.sums(scratch, band, i) + at.index, run(at)[i]);
      }
    });
  }
}

/// Returns, for each of the Terms that `terms(offset, at)` gives, its sum down each column.
template <size_t count, class Body>
std::array<const double*, count> sum_columns(const Team* team, Sheet sheet, void* scratch,
                                             Body terms) {
  const int64_t panels = divide_up(sheet.width, kPanel);
  clear_sums(sheet, scratch);
  for_items(team, sheet.bands * panels, sheet.elements, [=](int64_t item) {
    sum_panel<count>(sheet, scratch, item / panels, item % panels * kPanel, terms);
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
