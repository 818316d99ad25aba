#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>

#include "device/device.hpp"
#include "device/driver_api.hpp"

namespace allocator::core {

/// A vendor's library, opened at run time and never closed.
class Driver : public driver_api::Functions {
 public:
  /// Throws an Error with the loader's or the driver's reason.
  static std::shared_ptr<Driver> open(Vendor vendor);

  /// Makes open() load `path`, or the system's library again if that is empty. The driver that was
  /// open is retired: it makes no further call.
  static void replace(Vendor vendor, const std::string& path);

  Driver(Vendor vendor, void* library);

  bool is_hip() const noexcept { return vendor_ == Vendor::rocm; }
  int device_count() const noexcept { return device_count_; }

  /// Gives CUDA's primary context, which every framework shares. We never release it.
  driver_api::Context context_of(int index);

  /// Throws if the driver has been retired, or belongs to the parent of a fork.
  void require_usable() const {
    if (!is_usable()) fail("", kUnusable);
  }

  template <typename... Parameters, typename... Arguments>
  int attempt(const driver_api::Function<Parameters...>& function,
              Arguments... arguments) const noexcept {
    if (!is_usable()) return kUnusable;
    const int result = function.address(arguments...);
    // HIP remembers the error, and a framework's next check would take it for its own.
    if (result != driver_api::kSuccess && is_hip()) hip_clear_error.address();
    return result;
  }

  template <typename Function, typename... Arguments>
  void call(const Function& function, Arguments... arguments) const {
    check(function, attempt(function, arguments...));
  }

  template <typename Function>
  void check(const Function& function, int result) const {
    if (result != driver_api::kSuccess)
      fail(is_hip() ? function.hip_name : function.cuda_name, result);
  }

  /// Tries twice. It suits calls that give things back, whose failure cannot be reported.
  template <typename Function, typename... Arguments>
  void call_with_retry(const Function& function, Arguments... arguments) const noexcept {
    if (attempt(function, arguments...) != driver_api::kSuccess) attempt(function, arguments...);
  }

 private:
  static constexpr int kUnusable = -1;

  bool is_usable() const noexcept;
  [[noreturn]] void fail(const char* function, int result) const;

  const Vendor vendor_;
  void* const library_;
  const unsigned forks_at_start_;
  std::atomic<bool> retired_{false};
  int device_count_ = 0;
  std::map<int, driver_api::Context> contexts_;
};

}  // namespace allocator::core
