/// Compiles every kernel into the namespace INSTRUCTION_SET. One source file for each instruction
/// set includes this header, and setup.py gives each of those files its own compiler flags.
#pragma once

#include "kernels/activations.hpp"
#include "kernels/batch_norm.hpp"
#include "kernels/layer_norm.hpp"
#include "kernels/optimizers.hpp"
#include "kernels/scatter.hpp"
#include "kernels/softmax.hpp"
#include "kernels/table.hpp"

namespace allocator::kernels::INSTRUCTION_SET {

#define ALLOCATOR_ADDRESS(name) name,
const Table kTable{ALLOCATOR_KERNELS(ALLOCATOR_ADDRESS)};

}  // namespace allocator::kernels::INSTRUCTION_SET
