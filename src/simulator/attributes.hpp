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

/// cudaDeviceProp, with the fields that stay zero run together.
struct CudaProperties {
  char name[256];
  char identifiers[32];
  size_t total_memory;
  size_t shared_memory_per_block;
  int registers_per_block;
  int warp_size;
  size_t pitch;
  int threads_per_block;
  int block_and_grid_limits[6];
  size_t constant_memory;
  int major;
  int minor;
  size_t texture_alignments[2];
  int multiprocessors;
  int others[155];
};

/// The driver and the runtime number their attributes alike.
int cuda_attribute(int attribute);
int hip_attribute(int attribute);

CudaProperties cuda_properties(Gpu& gpu, int device);

PointerAttributes pointer_attributes(Gpu& gpu, Word address);

/// One CUpointer_attribute. With no allocation, the value is zero.
void get_pointer_attribute(Gpu& gpu, void* value, int attribute, Word address,
                           const Allocation* allocation);

}  // namespace allocator::simulator
