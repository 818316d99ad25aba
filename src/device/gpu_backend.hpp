#pragma once

#include <cstdio>
#include <memory>
#include <string>
#include <vector>

#include "device/backend.hpp"
#include "device/driver.hpp"

namespace allocator::core {

/// Device or pinned memory of one GPU, of either vendor, a whole region at a time.
class GpuBackend : public Backend {
 public:
  explicit GpuBackend(Device device);
  ~GpuBackend() override;

  Capabilities capabilities() const noexcept override;
  size_t memory_bytes() const override;
  std::string last_refusal() const override { return last_refusal_; }

  uintptr_t reserve(size_t size) noexcept override;
  void unreserve(Interval addresses) noexcept override;

  void copy(uintptr_t to, uintptr_t from, size_t size, Stream stream) override;
  void transfer(uintptr_t to, uintptr_t from, size_t size, Direction, Stream stream) override;
  void zero(Interval addresses, Stream stream) override;

  StreamId identify(Stream stream) override;
  void check_stream(Stream stream) override;
  void refuse_capture(Stream stream) override;
  Event record(Stream stream) override;
  Event record_all() override;
  bool has_passed(Event event) override;
  void make_wait(Stream stream, Event event) override;
  void discard(Event event) noexcept override;
  void synchronize(Stream stream) override;

 protected:
  /// Makes our GPU current for a while, and our calls harmless to other threads' graph captures.
  class DeviceGuard {
   public:
    explicit DeviceGuard(const GpuBackend& backend);
    ~DeviceGuard();

   private:
    void leave_device() noexcept;

    const Driver& driver_;
    bool switched_ = false;
    int previous_device_ = 0;
    int capture_mode_ = driver_api::kCaptureRelaxed;
  };

  /// Runs `action` in a DeviceGuard. If that throws, keeps the reason for last_refusal().
  template <typename Action>
  bool succeeds(Action action) noexcept {
    try {
      const DeviceGuard guard(*this);
      action();
      return true;
    } catch (const std::exception& error) {
      std::snprintf(last_refusal_, sizeof last_refusal_, "%s", error.what());
      return false;
    }
  }

  /// Runs an `action` that gives things back and does not throw. It needs no lock.
  template <typename Action>
  void clean_up(Action action) noexcept {
    for (int tries = 0; tries < 2; ++tries) {
      try {
        const DeviceGuard guard(*this);
        return action();
      } catch (const std::exception&) {  // The GPU could not be made current.
      }
    }
  }

  const std::shared_ptr<Driver> shared_driver_;
  Driver& driver_;
  const int index_;

 private:
  Stream native(Stream stream) const noexcept;
  template <typename Record>
  Event record_with(Record record);

  const Device device_;
  driver_api::Context context_ = nullptr;
  std::vector<Event> spare_events_;
  char last_refusal_[160] = "";
};

}  // namespace allocator::core
