#pragma once

#include "kernels/kernels.h"

// clang-format off
#define ALLOCATOR_KERNELS(each)                                                       \
  each(erf) each(erf_double) each(gelu) each(gelu_grad) each(relu_grad) each(dropout) \
  each(softmax) each(softmax_grad) each(cross_entropy) each(cross_entropy_grad)       \
  each(layer_norm) each(layer_norm_grad)                                              \
  each(column_sums) each(batch_statistics) each(batch_norm) each(batch_norm_grad)     \
  each(scatter_add) each(adamw) each(sgd) each(sum_of_squares)
// clang-format on

namespace allocator::kernels {

/// Pointers to the kernels that were compiled for one instruction set.
struct Table {
#define ALLOCATOR_FIELD(name) decltype(&kernel_##name) name;
  ALLOCATOR_KERNELS(ALLOCATOR_FIELD)
};

namespace baseline {
extern const Table kTable;
}
namespace avx2 {
extern const Table kTable;
}
namespace avx512 {
extern const Table kTable;
}

}  // namespace allocator::kernels
