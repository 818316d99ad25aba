#pragma once

#include <map>
#include <optional>
#include <vector>

#include "base/size.hpp"
#include "simulator/clock.hpp"

namespace allocator::simulator {

/// One operation's use of memory.
struct Access {
  size_t lane;
  uint64_t tick;
  uintptr_t stream;
  int device;
  const char* operation;
  bool writes;
};

/// The last writer of each range of bytes, and its readers since. Ranges are those of the backing
/// store, so that two mappings of one page share their history.
class History {
 public:
  /// An access that conflicts with a read or write of `range`, and that `now` does not follow.
  std::optional<Access> conflict(core::Interval range, bool writes, const Clock& now) const;

  void record(core::Interval range, const Access& access);
  void forget(core::Interval range);

  /// Now and then, drops the accesses that everything still to come will follow.
  void prune(const Clock& host);

 private:
  struct Cell {
    uintptr_t end;
    std::vector<Access> accesses;
  };
  using Cells = std::map<uintptr_t, Cell>;

  /// Makes `address` a border between cells, and returns the first cell from there on.
  Cells::iterator split(uintptr_t address);

  Cells cells_;
  size_t prune_at_ = 0;
};

}  // namespace allocator::simulator
