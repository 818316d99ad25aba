/// Shares work among a team. What an item computes never depends on who else works.
#pragma once

#include "kernels/kernels.h"
#include "kernels/lanes.hpp"
#include "kernels/sheet.hpp"

namespace allocator::kernels::INSTRUCTION_SET {

/// One thread's part. Flattened, and with its own copy of the body, so that all that the body
/// captured by value stays in registers.
template <class Body>
[[gnu::flatten, gnu::noinline]] void run_part(const Body& shared, int64_t begin, int64_t end) {
  const Body body = shared;
  body(begin, end);
}

/// Gives each thread one run `body(begin, end)` of `count` items, of `elements` in all.
template <class Body>
void share(const Team* team, int64_t count, int64_t elements, Body body) {
  if (count == 0) return;
  if (!team || count == 1 || elements < 2 * kElementsWorthAThread) return run_part(body, 0, count);

  struct Job {
    const Team& team;
    const Body& body;
    int64_t count;
  } job{*team, body, count};
  const auto work = [](void* data) {
    const auto& [team, body, count] = *static_cast<Job*>(data);
    const int64_t thread = team.thread(), threads = team.threads();
    run_part(body, count * thread / threads, count * (thread + 1) / threads);
  };
  // Always the whole team: libgomp ends the threads that a smaller one leaves out.
  team->parallel(work, &job, 0, 0);
}

/// Calls `body(item)` for each.
template <class Body>
void for_items(const Team* team, int64_t count, int64_t elements, Body body) {
  share(team, count, elements, [=](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) body(item);
  });
}

/// Calls `body(row, offset)`, with the offset of its first element, for each row that has one.
template <class Body>
void for_rows(const Team* team, int64_t rows, int64_t columns, Body body) {
  if (columns == 0) return;
  for_items(team, rows, rows * columns, [=](int64_t row) { body(row, row * columns); });
}

/// Calls `body(at)` for each vector of `count` elements.
template <class Body>
void for_elements(const Team* team, int64_t count, Body body) {
  share(team, divide_up(count, kLine), count, [=](int64_t begin, int64_t end) {
    for_lanes(begin * kLine, std::min(end * kLine, count), body);
  });
}

}  // namespace allocator::kernels::INSTRUCTION_SET
