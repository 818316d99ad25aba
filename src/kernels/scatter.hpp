#pragma once

#include "kernels/parallel.hpp"

namespace allocator::kernels::INSTRUCTION_SET {

/// Threads divide the outer and inner axes. Indices may repeat, so dividing them would be a race.
inline void scatter_add(const ThreadPool* pool, const int64_t* indices, const float* updates,
                        float* table, int64_t outer, int64_t size, int64_t count, int64_t inner) {
  if (inner == 1) {
    return for_items(pool, outer, outer * count, [=](int64_t o) {
      for (int64_t j = 0; j < count; ++j) table[o * size + indices[j]] += updates[o * count + j];
    });
  }
  constexpr int64_t kStrip = 4 * kCacheLineFloats;
  const int64_t strips = divide_up(inner, kStrip);
  parallel_for(pool, outer * strips, outer * count * inner, [=](int64_t first, int64_t last) {
    for (int64_t o = first / strips; o * strips < last; ++o) {
      const int64_t begin = std::max<int64_t>(first - o * strips, 0) * kStrip;
      const int64_t end = std::min((last - o * strips) * kStrip, inner);
      for (int64_t j = 0; j < count; ++j) {
        const float* update = updates + (o * count + j) * inner;
        float* row = table + (o * size + indices[j]) * inner;
        for_vectors(begin, end, [=](auto at) { at.store(row, at.load(row) + at.load(update)); });
      }
    }
  });
}

}  // namespace allocator::kernels::INSTRUCTION_SET
