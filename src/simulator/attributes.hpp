// What the drivers say about themselves, their devices and their pointers.
#pragma once

#include "simulator/common.hpp"

namespace allocator::simulator {

constexpr int kCudaVersion = 13000;
constexpr int kHipVersion = 70'125'424;

/// How the structures of HIP and of CUDA's runtime both begin.
struct PointerAttributes {
  int type;
  int device;
  Word device_pointer;
  Word host_pointer;
};

struct HipPointerAttributes {
  PointerAttributes common;
  int managed;
  unsigned flags;
};

/// The driver and the runtime number their attributes alike.
int cuda_attribute(Gpu& gpu, int attribute);

PointerAttributes pointer_attributes(Gpu& gpu, Word address);

/// One CUpointer_attribute. With no allocation, the value is zero.
void get_pointer_attribute(Gpu& gpu, void* value, int attribute, Word address,
                           const Allocation* allocation);

}  // namespace allocator::simulator
