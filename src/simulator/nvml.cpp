// The functions of libnvidia-ml.so.1 that PyTorch calls when it uses expandable segments.
#include "simulator/attributes.hpp"

namespace allocator::simulator {

constexpr int kNvmlNotSupported = 3;

SIMULATOR_API int nvmlInit_v2() { return kSuccess; }

SIMULATOR_API int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = kCudaVersion;
  return kSuccess;
}

SIMULATOR_API int nvmlDeviceGetHandleByPciBusId_v2(const char*, Word* device) {
  *device = new_handle();
  return kSuccess;
}

SIMULATOR_API int nvmlDeviceGetComputeRunningProcesses(Word, unsigned* count, void*) {
  *count = 0;
  return kSuccess;
}

SIMULATOR_API int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNvmlNotSupported; }
SIMULATOR_API int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNvmlNotSupported; }
SIMULATOR_API int nvmlDeviceGetGpuFabricInfoV() { return kNvmlNotSupported; }

}  // namespace allocator::simulator
