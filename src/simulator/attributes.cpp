#include "simulator/attributes.hpp"

namespace allocator::simulator {
namespace {

enum MemoryType : int { kUnregisteredMemory, kHostMemory, kDeviceMemory };

enum PointerAttribute : int {
  kContext = 1,
  kMemoryType = 2,
  kDevicePointer = 3,
  kHostPointer = 4,
  kIsManaged = 8,
  kDeviceOrdinal = 9,
  kRangeStart = 11,
  kRangeSize = 12,
  kMapped = 13,
};

constexpr int kNoOrdinal = -2;
constexpr int kLastCudaAttribute = 160;

}  // namespace

int cuda_attribute(int attribute) {
  require(attribute > 0 && attribute <= kLastCudaAttribute, "no such attribute");
  switch (attribute) {
    case 1:  // threads per block
      return 1024;
    case 10:  // warp size
      return 32;
    case 75:  // compute capability, major
      return 8;
    case 16:   // multiprocessors
    case 19:   // can map host memory
    case 41:   // unified addressing
    case 99:   // can register host memory
    case 102:  // virtual memory management
      return 1;
    default:  // Most other attributes are feature flags, and 0 means absent.
      return 0;
  }
}

int hip_attribute(int attribute) {
  require(attribute >= 0, "no such attribute");
  switch (attribute) {
    case 23:  // compute capability, major
      return 9;
    case 56:  // threads per block
      return 1024;
    case 87:  // warp size
      return 64;
    case 3:   // can map host memory
    case 63:  // multiprocessors
    case 85:  // unified addressing
    case 89:  // virtual memory management
    case 90:  // can register host memory
      return 1;
    default:
      return 0;
  }
}

CudaProperties cuda_properties(Gpu& gpu, int device) {
  CudaProperties properties{};
  get_device_name(gpu, properties.name, sizeof properties.name, device);
  properties.total_memory = gpu.memory.capacity();
  properties.threads_per_block = cuda_attribute(1);
  properties.warp_size = cuda_attribute(10);
  properties.multiprocessors = cuda_attribute(16);
  properties.major = cuda_attribute(75);
  return properties;
}

PointerAttributes pointer_attributes(Gpu& gpu, Word address) {
  const Allocation* allocation = gpu.memory.find(address);
  if (!allocation) return {kUnregisteredMemory, kNoOrdinal, 0, 0};
  if (allocation->on_host()) return {kHostMemory, allocation->device, address, address};
  return {kDeviceMemory, allocation->device, address, 0};
}

void get_pointer_attribute(Gpu& gpu, void* value, int attribute, Word address,
                           const Allocation* allocation) {
  const PointerAttributes known = pointer_attributes(gpu, address);
  const auto give = [&](auto result) { out(static_cast<decltype(result)*>(value)) = result; };
  switch (attribute) {
    case kContext:
      return give(allocation && allocation->kind != Allocation::kMapping
                      ? gpu.context_of(known.device)
                      : 0);
    case kMemoryType:
      return give(known.type);
    case kDevicePointer:
      return give(known.device_pointer);
    case kHostPointer:
      return give(known.host_pointer);
    case kIsManaged:
      return give(false);
    case kDeviceOrdinal:
      return give(known.device);
    case kRangeStart:
      return give(allocation ? allocation->begin : 0);
    case kRangeSize:
      return give(allocation ? allocation->size : 0);
    case kMapped:
      return give(allocation != nullptr);
    default:
      refuse_unsupported(gpu);
  }
}

}  // namespace allocator::simulator
