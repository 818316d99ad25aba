// What every exported function passes through: the lock, the counters and the exception barrier.
#pragma once

#include <mutex>
#include <new>
#include <type_traits>

#include "simulator/gpu.hpp"

#define SIMULATOR_API extern "C" __attribute__((visibility("default")))

namespace allocator::simulator {

struct Slot {
  std::mutex mutex;
  Gpu* gpu = nullptr;
};

inline Slot slots[2];

/// Numbers the driver functions in the order of their first call.
size_t call_slot(const char* name);
const char* call_name(size_t slot);

/// Why this thread's last call failed.
const char* last_reason();
int fail(Status status, const char* reason) noexcept;

/// Calls `body` with the vendor's simulation. It returns a status, or nothing for success.
template <typename Body>
int control(int vendor, const char* name, Body&& body) {
  if (vendor != kCuda && vendor != kRocm) return fail(kInvalidValue, "no such vendor");
  const std::lock_guard lock(slots[vendor].mutex);
  Gpu* gpu = slots[vendor].gpu;
  if (!gpu) return fail(kNoDevice, "no simulation is open");
  gpu->streams.call = name;
  try {
    if constexpr (std::is_void_v<decltype(body(*gpu))>) {
      body(*gpu);
      return kSuccess;
    } else {
      return body(*gpu);
    }
  } catch (const Failure& failure) {
    return fail(failure.status, failure.reason.c_str());
  } catch (const std::bad_alloc&) {
    return fail(kOutOfMemory, "the host is out of memory");
  }
}

/// The same for a driver function, whose calls are counted and can be made to fail.
template <typename Body>
int driver_call(Vendor vendor, const char* name, Body&& body) {
  static const size_t slot = call_slot(name);  // each lambda is its own instantiation
  return control(vendor, name, [&](Gpu& gpu) {
    if (slot >= gpu.calls.size()) gpu.calls.resize(slot + 1);
    ++gpu.calls[slot];
    require(!gpu.forked, "a driver does not survive fork", kNotInitialized);
    if (gpu.calls_until_failure && --gpu.calls_until_failure == 0) {
      gpu.failed_call = name;
      throw Failure{kUnknown, "the call was made to fail"};
    }
    return body(gpu);
  });
}

/// By vendor, what hipGetLastError and cudaGetLastError report.
inline thread_local int last_error[2];

/// The same for HIP and CUDA's runtime, which start on their first call and remember errors.
template <typename Body>
int runtime_call(Vendor vendor, const char* name, Body&& body) {
  const int status = driver_call(vendor, name, [&](Gpu& gpu) {
    gpu.initialized = true;
    return body(gpu);
  });
  if (status != kSuccess && status != kNotReady) last_error[vendor] = status;
  return status;
}

}  // namespace allocator::simulator
