#include "arena/host/memory_pressure.hpp"

#include <algorithm>
#include <utility>

namespace allocator::core {

bool MemoryPressure::sample() noexcept {
  // A process cannot grow without page faults, and those are cheaper to count.
  const long faults = host::page_faults();
  if (std::exchange(faults_, faults) != faults) resident_ = process_.resident_bytes();
  return resident_ > most_needed_ + slack_;
}

size_t MemoryPressure::excess(size_t least_idle, size_t reserved, double now) noexcept {
  // If the arena has had to take back what it released, the program is in a loop. A little more
  // memory then saves it a round of page faults in every step.
  if (reserved > reserved_after_release_) {
    slack_ = std::min(2 * slack_, 6 * MiB + most_needed_ / 32);
    reserved_after_release_ = SIZE_MAX;
  }
  most_needed_ = std::max(most_needed_, saturating_subtract(resident_, least_idle));
  // Twice the excess goes, since a process that has grown is likely to go on growing.
  const size_t growth = saturating_subtract(resident_, most_needed_ + slack_);
  return std::max(2 * growth, excess_in_cgroup(now));
}

void MemoryPressure::note_release(size_t reserved) noexcept {
  reserved_after_release_ = reserved;
  faults_ = -1;
}

double MemoryPressure::seconds_to_next_sample() const noexcept {
  constexpr double kBytesPerSecond = 2e9;
  return std::min(static_cast<double>(resident_ / 20 + 8 * MiB) / kBytesPerSecond, 0.1);
}

/// Other processes of the group may need the idle pages, so the last tenth of its limit stays free.
size_t MemoryPressure::excess_in_cgroup(double now) noexcept {
  constexpr double kPeriod = 0.02;
  std::optional<host::Cgroup>& cgroup = process_.cgroup();
  if (!cgroup || now < next_cgroup_sample_) return 0;
  next_cgroup_sample_ = now + kPeriod;
  return cgroup->bytes_over(cgroup->limit() / 10 * 9);
}

}  // namespace allocator::core
