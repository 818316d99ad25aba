#pragma once

#include "simulator/entry.hpp"

namespace allocator::simulator {

/// cuda-bindings and PyTorch find driver functions through this, by base name and CUDA version.
SIMULATOR_API int cuGetProcAddress_v2(const char* name, void** function, int version,
                                      uint64_t flags, int* outcome);

}  // namespace allocator::simulator
