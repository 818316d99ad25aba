/// The exported functions. Each calls the kernel compiled for the widest usable instruction set.

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "kernels/matrix_layout.hpp"
#include "kernels/table.hpp"

namespace allocator::kernels {
namespace {

const Table& choose() {
  const char* setting = std::getenv("ALLOCATOR_MAX_ISA");
  const std::string_view ceiling = setting && *setting ? setting : "avx512";
  if (ceiling == "baseline") return baseline::kTable;
  if (ceiling != "avx2" && ceiling != "avx512") {
    std::fprintf(stderr,
                 "allocator: ALLOCATOR_MAX_ISA=%s is ignored; use baseline, avx2 or avx512\n",
                 setting);
  }
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool wider = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
    return wider && ceiling != "avx2" ? avx512::kTable : avx2::kTable;
  }
#endif
  return baseline::kTable;
}

const Table& chosen = choose();

}  // namespace
}  // namespace allocator::kernels

using allocator::kernels::chosen;

int64_t kernel_scratch_bytes(int64_t rows, int64_t columns) {
  return allocator::kernels::scratch_bytes(rows, columns);
}

void kernel_erf(const ThreadPool* pool, const float* x, float* y, int64_t count) {
  chosen.erf(pool, x, y, count);
}

void kernel_erf_double(const ThreadPool* pool, const double* x, double* y, int64_t count) {
  chosen.erf_double(pool, x, y, count);
}

void kernel_gelu(const ThreadPool* pool, const float* x, float* y, int64_t count, int64_t by_tanh) {
  chosen.gelu(pool, x, y, count, by_tanh);
}

void kernel_gelu_grad(const ThreadPool* pool, const float* dy, const float* x, float* dx,
                      int64_t count, int64_t by_tanh) {
  chosen.gelu_grad(pool, dy, x, dx, count, by_tanh);
}

void kernel_relu_grad(const ThreadPool* pool, const float* dy, const float* y, float* dx,
                      int64_t count) {
  chosen.relu_grad(pool, dy, y, dx, count);
}

void kernel_dropout(const ThreadPool* pool, const float* x, const uint32_t* key, float* y,
                    int64_t count, int64_t stream, int64_t threshold, double scale) {
  chosen.dropout(pool, x, key, y, count, stream, threshold, scale);
}

void kernel_softmax(const ThreadPool* pool, const float* x, float* y, int64_t rows, int64_t columns,
                    int64_t kind) {
  chosen.softmax(pool, x, y, rows, columns, kind);
}

void kernel_softmax_grad(const ThreadPool* pool, const float* dy, const float* y, float* dx,
                         int64_t rows, int64_t columns, int64_t kind) {
  chosen.softmax_grad(pool, dy, y, dx, rows, columns, kind);
}

void kernel_cross_entropy(const ThreadPool* pool, const float* logits, const int64_t* labels,
                          float* loss, float* log_sum, int64_t rows, int64_t columns) {
  chosen.cross_entropy(pool, logits, labels, loss, log_sum, rows, columns);
}

void kernel_cross_entropy_grad(const ThreadPool* pool, const float* dloss, const float* logits,
                               const int64_t* labels, const float* log_sum, float* dlogits,
                               int64_t rows, int64_t columns) {
  chosen.cross_entropy_grad(pool, dloss, logits, labels, log_sum, dlogits, rows, columns);
}

void kernel_layer_norm(const ThreadPool* pool, const float* x, const float* scale,
                       const float* bias, float* y, int64_t rows, int64_t columns, double epsilon) {
  chosen.layer_norm(pool, x, scale, bias, y, rows, columns, epsilon);
}

void kernel_layer_norm_grad(const ThreadPool* pool, const float* dy, const float* x,
                            const float* scale, float* dx, float* dscale, float* dbias,
                            void* scratch, int64_t rows, int64_t columns, double epsilon) {
  chosen.layer_norm_grad(pool, dy, x, scale, dx, dscale, dbias, scratch, rows, columns, epsilon);
}

void kernel_column_sums(const ThreadPool* pool, const float* x, float* sums, void* scratch,
                        int64_t rows, int64_t columns) {
  chosen.column_sums(pool, x, sums, scratch, rows, columns);
}

void kernel_batch_statistics(const ThreadPool* pool, const float* x, float* mean, float* variance,
                             void* scratch, int64_t rows, int64_t columns) {
  chosen.batch_statistics(pool, x, mean, variance, scratch, rows, columns);
}

void kernel_batch_norm(const ThreadPool* pool, const float* x, const float* scale,
                       const float* bias, const float* mean, const float* variance, float* y,
                       void* scratch, int64_t rows, int64_t columns, double epsilon, int64_t relu) {
  chosen.batch_norm(pool, x, scale, bias, mean, variance, y, scratch, rows, columns, epsilon, relu);
}

void kernel_batch_norm_grad(const ThreadPool* pool, const float* dy, const float* x,
                            const float* scale, const float* bias, const float* mean,
                            const float* variance, float* dx, float* dscale, float* dbias,
                            void* scratch, int64_t rows, int64_t columns, double epsilon,
                            int64_t relu, int64_t of_batch) {
  chosen.batch_norm_grad(pool, dy, x, scale, bias, mean, variance, dx, dscale, dbias, scratch, rows,
                         columns, epsilon, relu, of_batch);
}

void kernel_scatter_add(const ThreadPool* pool, const int64_t* indices, const float* updates,
                        float* table, int64_t outer, int64_t size, int64_t count, int64_t inner) {
  chosen.scatter_add(pool, indices, updates, table, outer, size, count, inner);
}

void kernel_adamw(const ThreadPool* pool, const float* gradient, const float* c, const float* scale,
                  float* weight, float* mean, float* square, int64_t count) {
  chosen.adamw(pool, gradient, c, scale, weight, mean, square, count);
}

void kernel_sgd(const ThreadPool* pool, const float* gradient, const float* c, const float* scale,
                float* weight, float* velocity, int64_t count) {
  chosen.sgd(pool, gradient, c, scale, weight, velocity, count);
}

void kernel_sum_of_squares(const ThreadPool* pool, const float* x, float* sum, void* scratch,
                           int64_t count) {
  chosen.sum_of_squares(pool, x, sum, scratch, count);
}
