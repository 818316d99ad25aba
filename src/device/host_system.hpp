// What Linux says about this process's memory.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "device/host_files.hpp"

namespace allocator::core::host {

/// A control group that has a memory limit, in either version of cgroups.
class Cgroup {
 public:
  Cgroup(const std::string& folder, bool is_version_2, size_t limit);

  size_t limit() const noexcept { return limit_; }

  /// How far its memory is above `threshold`. The page cache that the kernel can drop does not
  /// count.
  size_t bytes_over(size_t threshold) noexcept;
  void keep_open() noexcept;

 private:
  size_t limit_;
  bool is_version_2_;
  KeptFile usage_file_, statistics_file_;
};

/// The one with the lowest limit among this process's group and its ancestors, if that is below
/// physical memory. `root` is where to find /proc and /sys.
std::optional<Cgroup> tightest_cgroup(const std::string& root = "");

/// Physical memory, or the tightest cgroup limit if that is lower.
size_t memory_bytes(const std::string& root = "");

/// What the purge thread watches. Only that thread reads it, so it needs no lock.
class ProcessMemory {
 public:
  static ProcessMemory& instance();
  explicit ProcessMemory(const std::string& root);

  /// The child of a fork calls this, so that its purge thread need open nothing.
  void keep_open() noexcept;
  /// Gives zero if /proc does not tell.
  size_t resident_bytes() noexcept;
  std::optional<Cgroup>& cgroup() noexcept { return cgroup_; }

 private:
  KeptFile statm_;
  std::optional<Cgroup> cgroup_;
};

long page_faults() noexcept;
size_t page_size() noexcept;

/// Whether transparent huge pages of exactly `size` can be had. With 64 KiB base pages they are
/// 512 MiB, far too coarse to ask for.
bool has_huge_pages(size_t size);
/// Whether memory gets them without asking.
bool are_huge_pages_default();

bool has_strict_overcommit();
/// Gives SIZE_MAX if there is no limit.
size_t address_space_limit() noexcept;
size_t max_mappings();

}  // namespace allocator::core::host
