#pragma once

#include "device/backend.hpp"

namespace allocator::core {

/// Pageable memory on Linux. The kernel supplies a page at its first touch, so mapping is free
/// and unmapping is a purge.
class HostBackend : public Backend {
 public:
  HostBackend();

  Capabilities capabilities() const noexcept override;
  size_t memory_bytes() const override;

  uintptr_t reserve(size_t size) noexcept override;
  void unreserve(Interval addresses) noexcept override;
  bool open(Interval addresses) noexcept override;
  void advise(Interval addresses, bool huge_pages) noexcept override;
  Remap reset(Interval addresses, Interval reservation, bool huge_pages) noexcept override;

  bool map(Interval) noexcept override { return true; }
  bool unmap(Interval addresses) noexcept override;
  Remap move(uintptr_t from, uintptr_t to) noexcept override;
  Remap renew(Interval addresses) noexcept override;

  void copy(uintptr_t to, uintptr_t from, size_t size, Stream stream) override;
  void zero(Interval addresses, Stream stream) override;
  void copy_sparse(uintptr_t to, uintptr_t from, size_t size, Stream stream) override;
  void zero_sparse(Interval addresses, Stream stream) override;

 private:
  Capabilities capabilities_;
  const bool may_set_numa_policy_;
  const bool merges_all_pages_;
};

}  // namespace allocator::core
