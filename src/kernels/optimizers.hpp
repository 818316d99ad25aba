#pragma once

#include <numeric>

#include "kernels/parallel.hpp"

namespace allocator::kernels::INSTRUCTION_SET {

inline void adamw(const ThreadPool* pool, const float* gradient, const float* c, const float* scale,
                  float* weight, float* mean, float* square, int64_t count) {
  const float decay = c[0], mean_share = c[1], beta2 = c[2], square_share = c[3];
  const float step_size = c[4], correction = c[5], epsilon = c[6], factor = scale ? *scale : 1;
  for_elements(pool, count, [=](auto at) {
    const Floats g = at.load(gradient) * factor;
    const Floats new_mean = at.load(mean) + (g - at.load(mean)) * mean_share;
    const Floats new_square = at.load(square) * beta2 + g * g * square_share;
    const Floats step = step_size * new_mean / (sqrt(new_square) * correction + epsilon);
    at.store(weight, at.load(weight) * decay - step);
    at.store(mean, new_mean);
    at.store(square, new_square);
  });
}

inline void sgd(const ThreadPool* pool, const float* gradient, const float* c, const float* scale,
                float* weight, float* velocity, int64_t count) {
  const float rate = c[0], weight_decay = c[1], momentum = c[2], undamped = c[3];
  const float gradient_share = c[4], velocity_share = c[5], factor = scale ? *scale : 1;
  for_elements(pool, count, [=](auto at) {
    const Floats old_weight = at.load(weight);
    Floats direction = at.load(gradient) * factor + old_weight * weight_decay;
    if (velocity) {
      const Floats new_velocity = at.load(velocity) * momentum + direction * undamped;
      at.store(velocity, new_velocity);
      direction = direction * gradient_share + new_velocity * velocity_share;
    }
    at.store(weight, old_weight - rate * direction);
  });
}

inline void sum_of_squares(const ThreadPool* pool, const float* x, float* total, void* scratch,
                           int64_t count) {
  const int64_t length =
      std::max(divide_up(count, kMaxChunks * kCacheLineFloats) * kCacheLineFloats, kGrainSize);
  const int64_t chunks = divide_up(count, length);
  double* sums = aligned(scratch);
  for_items(pool, chunks, count, [=](int64_t chunk) {
    sums[chunk] = sum(chunk * length, std::min((chunk + 1) * length, count),
                      [=](auto at) { return at.load(x) * at.load(x); });
  });
  *total = static_cast<float>(std::accumulate(sums, sums + chunks, 0.0));
}

}  // namespace allocator::kernels::INSTRUCTION_SET
