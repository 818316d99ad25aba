#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace allocator::simulator {

/// A vector clock. For each stream's queue, it counts the operations that precede some moment.
class Clock {
 public:
  uint64_t operator[](size_t queue) const { return queue < ticks_.size() ? ticks_[queue] : 0; }

  uint64_t advance(size_t queue) {
    if (queue >= ticks_.size()) ticks_.resize(queue + 1);
    return ++ticks_[queue];
  }

  void join(const Clock& other) {
    if (other.ticks_.size() > ticks_.size()) ticks_.resize(other.ticks_.size());
    for (size_t queue = 0; queue < other.ticks_.size(); ++queue) {
      ticks_[queue] = std::max(ticks_[queue], other.ticks_[queue]);
    }
  }

  bool covers(const Clock& other) const {
    for (size_t queue = 0; queue < other.ticks_.size(); ++queue) {
      if ((*this)[queue] < other.ticks_[queue]) return false;
    }
    return true;
  }

 private:
  std::vector<uint64_t> ticks_;
};

}  // namespace allocator::simulator
