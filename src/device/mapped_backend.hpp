#pragma once

#include <map>
#include <vector>

#include "device/gpu_backend.hpp"

namespace allocator::core {

/// Device memory by virtual mapping: each huge page is a handle of its own, since part of a mapping
/// cannot be unmapped.
class MappedBackend final : public GpuBackend {
 public:
  explicit MappedBackend(Device device) : GpuBackend(device) { properties_.location.id = index_; }

  /// Returns false if this GPU has no virtual mapping in steps of a huge page.
  bool prepare();

  Capabilities capabilities() const noexcept override;
  uintptr_t reserve(size_t size) noexcept override;
  void unreserve(Interval addresses) noexcept override;
  bool map(Interval addresses) noexcept override;
  bool unmap(Interval addresses) noexcept override;
  Remap move(uintptr_t from, uintptr_t to) noexcept override;

 private:
  void drop(Interval addresses) noexcept;

  driver_api::AllocationProperties properties_;
  /// Enabling peer access does not cover mappings, so every GPU that could have it is granted it.
  std::vector<driver_api::Access> access_;
  std::map<uintptr_t, driver_api::Handle> pages_;
};

}  // namespace allocator::core
