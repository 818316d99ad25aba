#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace allocator::simulator {

/// A vector clock: for each stream's lane, how many of its operations come before some moment.
class Clock {
 public:
  uint64_t operator[](size_t lane) const { return lane < ticks_.size() ? ticks_[lane] : 0; }

  uint64_t advance(size_t lane) {
    if (lane >= ticks_.size()) ticks_.resize(lane + 1);
    return ++ticks_[lane];
  }

  void join(const Clock& other) {
    if (other.ticks_.size() > ticks_.size()) ticks_.resize(other.ticks_.size());
    for (size_t lane = 0; lane < other.ticks_.size(); ++lane) {
      ticks_[lane] = std::max(ticks_[lane], other.ticks_[lane]);
    }
  }

  bool covers(const Clock& other) const {
    for (size_t lane = 0; lane < other.ticks_.size(); ++lane) {
      if ((*this)[lane] < other.ticks_[lane]) return false;
    }
    return true;
  }

 private:
  std::vector<uint64_t> ticks_;
};

}  // namespace allocator::simulator
