#pragma once

#include <algorithm>
#include <vector>

#include "planning/budget.hpp"

namespace allocator::core::planning {

/// Shares work among methods in proportion to their shares. A method that has just succeeded gets
/// more for a while.
class Scheduler {
 public:
  /// Adds a method, which first runs once each of the others has been charged `delay`.
  void add(Work share, Work delay = 0) { methods_.push_back({share, delay}); }

  size_t next() const {
    return std::min_element(methods_.begin(), methods_.end()) - methods_.begin();
  }

  void charge(size_t method, Work cost, bool succeeded) {
    Method& entry = methods_[method];
    entry.boost = succeeded ? kMostBoost : std::max<Work>(entry.boost - 1, 1);
    entry.charged += cost / (entry.share * entry.boost) + 1;
  }

 private:
  static constexpr Work kMostBoost = 6;

  struct Method {
    Work share;
    Work charged;
    Work boost = 1;
    bool operator<(const Method& other) const { return charged < other.charged; }
  };

  std::vector<Method> methods_;
};

}  // namespace allocator::core::planning
