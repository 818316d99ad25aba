#include "device/backend.hpp"

#include "base/error.hpp"
#include "device/host_backend.hpp"

namespace allocator::core {

std::unique_ptr<Backend> open_backend(Device device) {
  if (device == ALLOCATOR_CPU) return std::make_unique<HostBackend>();
  throw Error(ALLOCATOR_DEVICE_UNAVAILABLE,
              device_name(device) + " is unavailable: this version serves cpu memory only");
}

}  // namespace allocator::core
