/// The executor's CPU kernels: the few that NumPy is bad at. Private to allocator.training.
///
/// Arrays are dense and row-major, with no alignment beyond their type's. A kernel allocates
/// nothing, reads no output before writing it unless it says so, accepts sizes of zero, and gives
/// the same bits on any number of threads. "In place" names the inputs that an output may be.
///
/// The widest instruction set that the CPU has is chosen as the library loads, and the last bits of
/// a result depend on it. ALLOCATOR_MAX_ISA (baseline, avx2 or avx512) sets a ceiling.
#ifndef ALLOCATOR_KERNELS_H
#define ALLOCATOR_KERNELS_H

#include <stdint.h>

#pragma GCC visibility push(default)
extern "C" {

/// An OpenMP runtime that is already in the process, so that two pools never fight over the cores.
/// A null team means the calling thread alone.
struct Team {
  /// GOMP_parallel
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread)();   ///< omp_get_thread_num
  int (*threads)();  ///< omp_get_num_threads
};

/// How many bytes a kernel's `scratch` holds, for its `rows` and `columns`.
int64_t kernel_scratch_bytes(int64_t rows, int64_t columns);

// Element by element. In place: any input.
void kernel_erf(const Team*, const float* x, float* y, int64_t count);
void kernel_erf_double(const Team*, const double* x, double* y, int64_t count);
void kernel_gelu(const Team*, const float* x, float* y, int64_t count, int64_t by_tanh);
void kernel_gelu_grad(const Team*, const float* dy, const float* x, float* dx, int64_t count,
                      int64_t by_tanh);
/// dx = y > 0 ? dy : 0
void kernel_relu_grad(const Team*, const float* dy, const float* y, float* dx, int64_t count);

/// y[i] = hash(i) >= threshold ? x[i] * scale : 0, in wrapping 32-bit arithmetic, where
///   hash(i) = mix(mix(i + key[0]) ^ key[1] ^ stream)
///   mix(h): h ^= h >> 16; h *= 0x85ebca6b; h ^= h >> 13; h *= 0xc2b2ae35; h ^= h >> 16
/// The array form of Dropout computes the same. In place: x.
void kernel_dropout(const Team*, const float* x, const uint32_t* key, float* y, int64_t count,
                    int64_t stream, int64_t threshold, double scale);

// Along each row. In place: any input of the output's shape.
/// `kind` 0 is softmax; 1 also gives 0 wherever that would be NaN; 2 is log-softmax.
void kernel_softmax(const Team*, const float* x, float* y, int64_t rows, int64_t columns,
                    int64_t kind);
void kernel_softmax_grad(const Team*, const float* dy, const float* y, float* dx, int64_t rows,
                         int64_t columns, int64_t kind);
/// loss[row] = log_sum[row] - logits[row, labels[row]]. Labels are within range.
void kernel_cross_entropy(const Team*, const float* logits, const int64_t* labels, float* loss,
                          float* log_sum, int64_t rows, int64_t columns);
void kernel_cross_entropy_grad(const Team*, const float* dloss, const float* logits,
                               const int64_t* labels, const float* log_sum, float* dlogits,
                               int64_t rows, int64_t columns);
/// `bias` may be null.
void kernel_layer_norm(const Team*, const float* x, const float* scale, const float* bias, float* y,
                       int64_t rows, int64_t columns, double epsilon);
/// Finds each row's mean and deviation again, so that the forward pass keeps only x.
/// `dbias` may be null.
void kernel_layer_norm_grad(const Team*, const float* dy, const float* x, const float* scale,
                            float* dx, float* dscale, float* dbias, void* scratch, int64_t rows,
                            int64_t columns, double epsilon);

// Down each column, which is a channel. In place: any input of the output's shape.
void kernel_column_sums(const Team*, const float* x, float* sums, void* scratch, int64_t rows,
                        int64_t columns);
/// The variance is the biased one, and is accurate even where the mean is far larger.
void kernel_batch_statistics(const Team*, const float* x, float* mean, float* variance,
                             void* scratch, int64_t rows, int64_t columns);
/// y = (x - mean) / sqrt(variance + epsilon) * scale + bias, then ReLU if asked for.
void kernel_batch_norm(const Team*, const float* x, const float* scale, const float* bias,
                       const float* mean, const float* variance, float* y, void* scratch,
                       int64_t rows, int64_t columns, double epsilon, int64_t relu);
/// With `of_batch` the mean and variance are x's own, and dx accounts for that. With `relu`, dy is
/// that of the ReLU, whose sign is found again exactly as kernel_batch_norm found it.
void kernel_batch_norm_grad(const Team*, const float* dy, const float* x, const float* scale,
                            const float* bias, const float* mean, const float* variance, float* dx,
                            float* dscale, float* dbias, void* scratch, int64_t rows,
                            int64_t columns, double epsilon, int64_t relu, int64_t of_batch);

/// table[o, indices[j], i] += updates[o, j, i], in the order of j. Indices are within [0, size).
void kernel_scatter_add(const Team*, const int64_t* indices, const float* updates, float* table,
                        int64_t outer, int64_t size, int64_t count, int64_t inner);

// Optimizers, which update their outputs. g = gradient * *scale, or the gradient if that is null.
/// With c = {decay, 1 - beta1, beta2, 1 - beta2, step_size, 1 / sqrt(1 - beta2^t), epsilon}:
///   mean += (g - mean) * c[1];  square = square * c[2] + g * g * c[3]
///   weight = weight * c[0] - c[4] * mean / (sqrt(square) * c[5] + c[6])
void kernel_adamw(const Team*, const float* gradient, const float* c, const float* scale,
                  float* weight, float* mean, float* square, int64_t count);
/// With c = {rate, weight_decay, momentum, 1 - dampening, share of g, share of velocity}:
///   g += weight * c[1];  velocity = velocity * c[2] + g * c[3]
///   weight -= c[0] * (g * c[4] + velocity * c[5]), or c[0] * g if `velocity` is null
void kernel_sgd(const Team*, const float* gradient, const float* c, const float* scale,
                float* weight, float* velocity, int64_t count);
/// Accurate to float precision at any count. Its scratch is that of one row and one column.
void kernel_sum_of_squares(const Team*, const float* x, float* sum, void* scratch, int64_t count);
}
#pragma GCC visibility pop

#endif
