#include "simulator/lookup.hpp"

#include <dlfcn.h>

#include <string>
#include <string_view>

namespace allocator::simulator {
namespace {

constexpr uint64_t kPerThreadDefaultStream = 2;
/// Before this version, addresses and sizes had 32 bits.
constexpr int kFirstWideVersion = 3020;

/// From the given CUDA version on, each name means a newer function that the simulator lacks.
constexpr std::pair<std::string_view, int> kSuperseded[] = {
    {"cuStreamGetCtx", 12050},
    {"cuCtxGetDevice", 13000},
    {"cuCtxSynchronize", 13000},
    {"cuLaunchHostFunc", 13020},
};

void* find(const std::string& name, int version) {
  static void* const self = dlopen("liballocator_simulator.so", RTLD_LAZY | RTLD_NOLOAD);
  for (const auto& [superseded, since] : kSuperseded) {
    if (name == superseded && version >= since) return nullptr;
  }
  if (name.rfind("cu", 0) != 0) return nullptr;
  if (void* second = dlsym(self, (name + "_v2").c_str())) {
    return version >= kFirstWideVersion ? second : nullptr;
  }
  return dlsym(self, name.c_str());
}

}  // namespace

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags,
                        int* outcome) {
  if (!name || !function) return kInvalidValue;
  *function = flags == kPerThreadDefaultStream ? nullptr : find(name, version);
  if (outcome) *outcome = *function ? 0 : 1;
  return kSuccess;
}

}  // namespace allocator::simulator
