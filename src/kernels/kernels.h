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

/// The entry points of an OpenMP runtime that is already in the process. The kernels borrow its
/// threads, because a second pool would compete with it for the cores. Given a null pool, a kernel
/// runs on the calling thread alone.
struct ThreadPool {
  /// GOMP_parallel
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread)();   ///< omp_get_thread_num
  int (*threads)();  ///< omp_get_num_threads
};

/// Returns the size that a kernel's `scratch` must have for these `rows` and `columns`.
int64_t kernel_scratch_bytes(int64_t rows, int64_t columns);

// These kernels work element by element. In place: any input.
void kernel_erf(const ThreadPool*, const float* x, float* y, int64_t count);
void kernel_erf_double(const ThreadPool*, const double* x, double* y, int64_t count);
void kernel_gelu(const ThreadPool*, const float* x, float* y, int64_t count, int64_t by_tanh);
void kernel_gelu_grad(const ThreadPool*, const float* dy, const float* x, float* dx, int64_t count,
                      int64_t by_tanh);
/// dx = y > 0 ? dy : 0
void kernel_relu_grad(const ThreadPool*, const float* dy, const float* y, float* dx, int64_t count);

/// y[i] = hash(i) >= threshold ? x[i] * scale : 0, in wrapping 32-bit arithmetic, where
///   hash(i) = mix(mix(i + key[0]) ^ key[1] ^ stream)
///   mix(h): h ^= h >> 16; h *= 0x85ebca6b; h ^= h >> 13; h *= 0xc2b2ae35; h ^= h >> 16
/// The array form of Dropout computes the same. In place: x.
void kernel_dropout(const ThreadPool*, const float* x, const uint32_t* key, float* y, int64_t count,
                    int64_t stream, int64_t threshold, double scale);

// These kernels work along each row. In place: any input of the output's shape.
/// `kind` 0 is softmax; 1 also gives 0 wherever that would be NaN; 2 is log-softmax.
void kernel_softmax(const ThreadPool*, const float* x, float* y, int64_t rows, int64_t columns,
                    int64_t kind);
void kernel_softmax_grad(const ThreadPool*, const float* dy, const float* y, float* dx,
                         int64_t rows, int64_t columns, int64_t kind);
/// loss[row] = log_sum[row] - logits[row, labels[row]]. Labels are within range.
void kernel_cross_entropy(const ThreadPool*, const float* logits, const int64_t* labels,
                          float* loss, float* log_sum, int64_t rows, int64_t columns);
void kernel_cross_entropy_grad(const ThreadPool*, const float* dloss, const float* logits,
                               const int64_t* labels, const float* log_sum, float* dlogits,
                               int64_t rows, int64_t columns);
/// `bias` may be null.
void kernel_layer_norm(const ThreadPool*, const float* x, const float* scale, const float* bias,
                       float* y, int64_t rows, int64_t columns, double epsilon);
/// Recomputes each row's mean and deviation, so that the forward pass has to keep only x. The
/// caller may pass null for `dbias`.
void kernel_layer_norm_grad(const ThreadPool*, const float* dy, const float* x, const float* scale,
                            float* dx, float* dscale, float* dbias, void* scratch, int64_t rows,
                            int64_t columns, double epsilon);

// These kernels reduce down each column (channel). In place: any input of the output's shape.
void kernel_column_sums(const ThreadPool*, const float* x, float* sums, void* scratch, int64_t rows,
                        int64_t columns);
/// The variance is the biased one, and is accurate even where the mean is far larger.
void kernel_batch_statistics(const ThreadPool*, const float* x, float* mean, float* variance,
                             void* scratch, int64_t rows, int64_t columns);
/// y = (x - mean) / sqrt(variance + epsilon) * scale + bias, then ReLU if asked for.
void kernel_batch_norm(const ThreadPool*, const float* x, const float* scale, const float* bias,
                       const float* mean, const float* variance, float* y, void* scratch,
                       int64_t rows, int64_t columns, double epsilon, int64_t relu);
/// Set `of_batch` if the mean and variance were computed from x, so that dx includes their
/// gradients. With `relu`, dy is the gradient after the ReLU, and the kernel recomputes the ReLU's
/// mask exactly as kernel_batch_norm did.
void kernel_batch_norm_grad(const ThreadPool*, const float* dy, const float* x, const float* scale,
                            const float* bias, const float* mean, const float* variance, float* dx,
                            float* dscale, float* dbias, void* scratch, int64_t rows,
                            int64_t columns, double epsilon, int64_t relu, int64_t of_batch);

/// table[o, indices[j], i] += updates[o, j, i], in the order of j. Indices are within [0, size).
void kernel_scatter_add(const ThreadPool*, const int64_t* indices, const float* updates,
                        float* table, int64_t outer, int64_t size, int64_t count, int64_t inner);

// The optimizers update their outputs. Below, g is gradient * *scale; a null `scale` means 1.
/// With c = {decay, 1 - beta1, beta2, 1 - beta2, step_size, 1 / sqrt(1 - beta2^t), epsilon}:
///   mean += (g - mean) * c[1];  square = square * c[2] + g * g * c[3]
///   weight = weight * c[0] - c[4] * mean / (sqrt(square) * c[5] + c[6])
void kernel_adamw(const ThreadPool*, const float* gradient, const float* c, const float* scale,
                  float* weight, float* mean, float* square, int64_t count);
/// With c = {rate, weight_decay, momentum, 1 - dampening, share of g, share of velocity}:
///   g += weight * c[1];  velocity = velocity * c[2] + g * c[3]
///   weight -= c[0] * (g * c[4] + velocity * c[5]), or c[0] * g if `velocity` is null
void kernel_sgd(const ThreadPool*, const float* gradient, const float* c, const float* scale,
                float* weight, float* velocity, int64_t count);
/// The sum is accurate to float precision at any count. Size `scratch` for 1 row and 1 column.
void kernel_sum_of_squares(const ThreadPool*, const float* x, float* sum, void* scratch,
                           int64_t count);
}
#pragma GCC visibility pop

#endif
