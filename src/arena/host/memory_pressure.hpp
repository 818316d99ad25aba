#pragma once

#include <cstddef>

#include "base/size.hpp"
#include "device/host_system.hpp"

namespace allocator::core {

/// Watches the whole process while an arena has idle pages, and says how many of them must go.
///
/// The process needs its resident memory less the idle pages. The arena may keep idle pages up to
/// the most that the process has ever needed, because those add nothing to its peak. Not
/// thread-safe.
class MemoryPressure {
 public:
  explicit MemoryPressure(host::ProcessMemory& process) : process_(process) {}

  /// Looks at the process. Returns whether it has grown beyond what it has needed before.
  bool sample() noexcept;

  /// The idle bytes to release after a sample. `least_idle` is the least since the sample before.
  size_t excess(size_t least_idle, size_t reserved, double now) noexcept;
  /// `reserved` is what the arena holds afterwards.
  void note_release(size_t reserved) noexcept;

  /// The time in which a fast program could not grow by more than a twentieth.
  double seconds_to_next_sample() const noexcept;

 private:
  size_t excess_in_cgroup(double now) noexcept;

  host::ProcessMemory& process_;
  size_t resident_ = 0;
  size_t most_needed_ = 0;
  /// The kernel's count of resident pages is not exact, and small objects come and go.
  size_t slack_ = 2 * MiB;
  size_t reserved_after_release_ = SIZE_MAX;
  /// The process's count of page faults at the last sample, or -1 if that sample is out of date.
  long faults_ = -1;
  double next_cgroup_sample_ = 0;
};

}  // namespace allocator::core
