/// Parallel loops on a thread pool. An item's result never depends on which thread computes it.
#pragma once

#include "kernels/kernels.h"
#include "kernels/matrix_layout.hpp"
#include "kernels/simd.hpp"

namespace allocator::kernels::INSTRUCTION_SET {

/// Runs one thread's share of a loop. The function is flattened and copies the body, so that the
/// values that the body captured stay in registers.
template <class Body>
[[gnu::flatten, gnu::noinline]] void run_range(const Body& shared, int64_t begin, int64_t end) {
  const Body body = shared;
  body(begin, end);
}

/// Divides `count` items among the threads, each of which calls `body(begin, end)` once. The items
/// have `elements` elements in all; if those are few, the calling thread does all the work.
template <class Body>
void parallel_for(const ThreadPool* pool, int64_t count, int64_t elements, Body body) {
  if (count == 0) return;
  if (!pool || count == 1 || elements < 2 * kGrainSize) return run_range(body, 0, count);

  struct Job {
    const ThreadPool& pool;
    const Body& body;
    int64_t count;
  } job{*pool, body, count};
  const auto work = [](void* data) {
    const auto& [pool, body, count] = *static_cast<Job*>(data);
    const int64_t thread = pool.thread(), threads = pool.threads();
    run_range(body, count * thread / threads, count * (thread + 1) / threads);
  };
  // The call asks for every thread, because libgomp would end those that a smaller request omits.
  pool->parallel(work, &job, 0, 0);
}

/// Calls `body(item)` for each item in [0, count).
template <class Body>
void for_items(const ThreadPool* pool, int64_t count, int64_t elements, Body body) {
  parallel_for(pool, count, elements, [=](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) body(item);
  });
}

/// Calls `body(row, offset)` for each row, where `offset` is the index of its first element. Does
/// nothing if the rows are empty.
template <class Body>
void for_rows(const ThreadPool* pool, int64_t rows, int64_t columns, Body body) {
  if (columns == 0) return;
  for_items(pool, rows, rows * columns, [=](int64_t row) { body(row, row * columns); });
}

/// Calls `body(at)` for each vector of `count` elements.
template <class Body>
void for_elements(const ThreadPool* pool, int64_t count, Body body) {
  parallel_for(pool, divide_up(count, kCacheLineFloats), count, [=](int64_t begin, int64_t end) {
    for_vectors(begin * kCacheLineFloats, std::min(end * kCacheLineFloats, count), body);
  });
}

}  // namespace allocator::kernels::INSTRUCTION_SET
