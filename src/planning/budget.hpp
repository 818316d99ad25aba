#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "base/time_budget.hpp"

namespace allocator::core::planning {

/// A count of steps, weighted so that one takes about a nanosecond.
using Work = uint64_t;
constexpr Work kEndless = UINT64_MAX / 2;

/// Budget throws this to stop a solver. The caller that holds the best plan catches it.
struct Halt {};

/// Counts work, and throws Halt when the work or the time is up, or the caller asks to stop.
class Budget {
 public:
  /// `wants_to_stop` is called every 20 ms.
  Budget(Work limit, double deadline, std::function<bool()> wants_to_stop)
      : limit_(limit), deadline_(deadline), wants_to_stop_(std::move(wants_to_stop)) {}

  /// Turns the limits on. They are off at first, because a first plan must be made at any cost.
  void enforce() { enforced_ = true; }

  bool is_enforced() const { return enforced_; }

  void spend(Work work) {
    spent_ += work;
    if (spent_ >= next_poll_) poll();
  }

  Work spent() const { return spent_; }
  Work limit() const { return limit_; }

 private:
  void poll() {
    next_poll_ = spent_ + 50'000;
    const double now = read_clock();
    if (enforced_ && (spent_ >= limit_ || now >= deadline_)) throw Halt{};
    if (now < next_callback_) return;
    next_callback_ = now + 0.02;
    if (wants_to_stop_()) throw Halt{};
  }

  const Work limit_;
  const double deadline_;
  const std::function<bool()> wants_to_stop_;
  bool enforced_ = false;
  Work spent_ = 0;
  Work next_poll_ = 0;
  double next_callback_ = 0;
};

}  // namespace allocator::core::planning
