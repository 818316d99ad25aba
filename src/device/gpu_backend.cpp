#include "device/gpu_backend.hpp"

#include <atomic>
#include <cstring>

#include "base/compiler.hpp"
#include "base/error.hpp"
#include "device/host_system.hpp"

namespace allocator::core {
namespace {

using namespace driver_api;

bool is_special(Stream stream) { return as_address(stream) <= kPerThreadStream; }

/// The per-thread default stream has one handle, but is another stream in every thread.
StreamId id_of_this_threads_stream() {
  static std::atomic<StreamId> next{StreamId{1} << 62};
  static ALLOCATOR_FAST_TLS StreamId id = 0;
  return id != 0 ? id : id = next++;
}

}  // namespace

GpuBackend::DeviceGuard::DeviceGuard(const GpuBackend& backend) : driver_(backend.driver_) {
  if (driver_.is_hip()) {
    driver_.call(driver_.current_device, &previous_device_);
    if (previous_device_ != backend.index_) driver_.call(driver_.set_device, backend.index_);
    switched_ = previous_device_ != backend.index_;
  } else {
    Context current;
    driver_.call(driver_.current_context, &current);
    if (current != backend.context_) driver_.call(driver_.push_context, backend.context_);
    switched_ = current != backend.context_;
  }
  const int result = driver_.attempt(driver_.exchange_capture_mode, &capture_mode_);
  if (result != kSuccess) leave_device();
  driver_.check(driver_.exchange_capture_mode, result);
}

GpuBackend::DeviceGuard::~DeviceGuard() {
  driver_.call_with_retry(driver_.exchange_capture_mode, &capture_mode_);
  leave_device();
}

void GpuBackend::DeviceGuard::leave_device() noexcept {
  if (!switched_) return;
  Context ours;
  driver_.is_hip() ? driver_.call_with_retry(driver_.set_device, previous_device_)
                   : driver_.call_with_retry(driver_.pop_context, &ours);
}

GpuBackend::GpuBackend(Device device)
    : shared_driver_(Driver::open(*vendor_of(device))),
      driver_(*shared_driver_),
      index_(ALLOCATOR_DEVICE_INDEX(device)),
      device_(device) {
  if (index_ >= driver_.device_count()) {
    throw Error(ALLOCATOR_DEVICE_UNAVAILABLE,
                "the driver counts " + std::to_string(driver_.device_count()) + " GPUs");
  }
  if (!driver_.is_hip()) context_ = driver_.context_of(index_);
}

GpuBackend::~GpuBackend() {
  if (spare_events_.empty()) return;
  clean_up([&] {
    for (const Event event : spare_events_) driver_.call_with_retry(driver_.destroy_event, event);
  });
}

Capabilities GpuBackend::capabilities() const noexcept {
  Capabilities found;
  found.placement = Placement::whole_regions;
  found.asynchronous = true;
  found.host_access = is_pinned(device_);
  found.fine_page = is_pinned(device_) ? 64 * KiB : kHugePage;
  found.alignment = 256;  // The vendors' allocators give this, and their kernels assume it.
  return found;
}

size_t GpuBackend::memory_bytes() const {
  if (is_pinned(device_)) return host::memory_bytes();
  size_t total;
  driver_.call(driver_.total_memory, &total, index_);
  return total;
}

uintptr_t GpuBackend::reserve(size_t size) noexcept {
  uintptr_t address = 0;
  const bool served = succeeds([&] {
    is_pinned(device_) ? driver_.call(driver_.allocate_pinned, &address, size, kHostPortable)
                       : driver_.call(driver_.allocate, &address, size);
  });
  return served ? address : 0;
}

void GpuBackend::unreserve(Interval addresses) noexcept {
  clean_up([&] {
    driver_.call_with_retry(is_pinned(device_) ? driver_.free_pinned : driver_.free,
                            addresses.begin);
  });
}

void GpuBackend::copy(uintptr_t to, uintptr_t from, size_t size, Stream stream) {
  if (!is_pinned(device_)) return transfer(to, from, size, ALLOCATOR_WITHIN_DEVICE, stream);
  std::memcpy(as_pointer(to), as_pointer(from), size);
}

void GpuBackend::transfer(uintptr_t to, uintptr_t from, size_t size, Direction, Stream stream) {
  const DeviceGuard guard(*this);
  driver_.is_hip()
      ? driver_.call(driver_.hip_copy, to, from, size, kHipCopyByAddress, native(stream))
      : driver_.call(driver_.cuda_copy, to, from, size, native(stream));
}

void GpuBackend::zero(Interval addresses, Stream stream) {
  if (is_pinned(device_)) {
    std::memset(as_pointer(addresses.begin), 0, addresses.size());
    return;
  }
  const DeviceGuard guard(*this);
  driver_.call(driver_.fill, addresses.begin, uint8_t{0}, addresses.size(), native(stream));
}

StreamId GpuBackend::identify(Stream stream) {
  driver_.require_usable();
  if (as_address(stream) == kPerThreadStream) return id_of_this_threads_stream();
  if (is_special(stream)) return kDefaultStreamId;
  if (driver_.stream_id.address == nullptr) return as_address(stream);
  StreamId id;
  driver_.call(driver_.stream_id, stream, &id);
  return id + 1;
}

void GpuBackend::check_stream(Stream stream) {
  if (is_special(stream)) return;
  Context context = context_;
  int index = index_;
  if (driver_.stream_context.address) driver_.call(driver_.stream_context, stream, &context);
  if (driver_.stream_device.address) driver_.call(driver_.stream_device, stream, &index);
  if (context != context_ || index != index_) {
    reject("stream " + format_address(as_address(stream)) + " is not on the GPU of " +
           device_name(device_));
  }
}

void GpuBackend::refuse_capture(Stream stream) {
  if (as_address(stream) <= kLegacyStream) return;
  int status;
  if (is_special(stream)) {
    const DeviceGuard guard(*this);
    driver_.call(driver_.is_capturing, stream, &status);
  } else {
    driver_.call(driver_.is_capturing, stream, &status);
  }
  if (status != 0) reject("the stream is capturing a graph; allocate and copy before the capture");
}

template <typename Record>
Event GpuBackend::record_with(Record record) {
  const DeviceGuard guard(*this);
  if (spare_events_.empty()) {
    spare_events_.reserve(1);
    Event fresh;
    driver_.call(driver_.create_event, &fresh, kEventWithoutTiming);
    spare_events_.push_back(fresh);
  }
  const Event event = spare_events_.back();
  record(event);
  spare_events_.pop_back();
  return event;
}

Event GpuBackend::record(Stream stream) {
  return record_with(
      [&](Event event) { driver_.call(driver_.record_event, event, native(stream)); });
}

Event GpuBackend::record_all() {
  if (driver_.record_context.address == nullptr) return nullptr;
  return record_with([&](Event event) { driver_.call(driver_.record_context, context_, event); });
}

bool GpuBackend::has_passed(Event event) {
  const DeviceGuard guard(*this);
  const int result = driver_.attempt(driver_.query_event, event);
  if (result != kNotReady) driver_.check(driver_.query_event, result);
  return result == kSuccess;
}

void GpuBackend::make_wait(Stream stream, Event event) {
  const DeviceGuard guard(*this);
  stream == ALLOCATOR_STREAM_HOST ? driver_.call(driver_.synchronize_event, event)
                                  : driver_.call(driver_.wait_event, native(stream), event, 0u);
}

void GpuBackend::discard(Event event) noexcept {
  try {
    spare_events_.push_back(event);
  } catch (const std::bad_alloc&) {
    driver_.call_with_retry(driver_.destroy_event, event);
  }
}

void GpuBackend::synchronize(Stream stream) {
  const DeviceGuard guard(*this);
  stream == ALLOCATOR_STREAM_ALL ? driver_.call(driver_.synchronize_device)
                                 : driver_.call(driver_.synchronize_stream, native(stream));
}

/// Not every HIP knows the legacy stream by CUDA's handle.
Stream GpuBackend::native(Stream stream) const noexcept {
  return as_address(stream) == kLegacyStream ? nullptr : stream;
}

}  // namespace allocator::core
