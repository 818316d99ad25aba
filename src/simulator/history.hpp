#pragma once

#include <map>
#include <optional>
#include <vector>

#include "base/size.hpp"
#include "simulator/clock.hpp"

namespace allocator::simulator {

/// One operation's use of memory.
struct Access {
  size_t queue;
  uint64_t tick;
  uintptr_t stream;
  int device;
  const char* operation;
  bool writes;
};

/// Records the last write to each range of bytes, and the reads since that write. Ranges are
/// addresses in the backing store, so that two mappings of one page share their history.
class History {
 public:
  /// Returns an earlier access that races with a read or write of `range` at time `now`, if any.
  std::optional<Access> conflict(core::Interval range, bool writes, const Clock& now) const;

  void record(core::Interval range, const Access& access);
  void forget(core::Interval range);

  /// Drops the accesses that the host has waited for, since no later work can race with them. To
  /// keep the cost low, it acts only once the history has doubled in size.
  void prune(const Clock& host);

 private:
  struct Segment {
    uintptr_t end;
    std::vector<Access> accesses;
  };
  using Segments = std::map<uintptr_t, Segment>;

  /// Splits the segment that spans `address`, and returns the first segment at or after `address`.
  Segments::iterator split(uintptr_t address);

  Segments segments_;
  size_t prune_at_ = 0;
};

}  // namespace allocator::simulator
