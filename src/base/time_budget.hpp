#pragma once

#include <time.h>

#include <algorithm>

namespace allocator::core {

inline double read_clock(clockid_t clock = CLOCK_MONOTONIC) noexcept {
  timespec now{};
  clock_gettime(clock, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

/// Keeps optional work to a share of the time that passes, after a first burst. Not thread-safe.
class TimeBudget {
 public:
  /// The coarse clock is several times cheaper to read, but refills the budget only every few
  /// milliseconds.
  TimeBudget(double share, double burst_seconds, clockid_t clock = CLOCK_MONOTONIC_COARSE)
      : clock_(clock), share_(share), burst_(burst_seconds), credit_(burst_seconds) {}

  bool has_credit() noexcept {
    const double now = read_clock(clock_);
    credit_ = std::min(burst_, credit_ + share_ * (now - updated_));
    updated_ = now;
    return credit_ > 0;
  }

  void charge(double seconds) noexcept { credit_ = std::max(-burst_, credit_ - seconds); }

  /// Charges processor time, so that being descheduled costs nothing. A `weight` above one stands
  /// for what the work will cost the program later.
  template <typename Work>
  void spend(Work work, double weight = 1) {
    const double start = read_clock(CLOCK_THREAD_CPUTIME_ID);
    work();
    charge(weight * (read_clock(CLOCK_THREAD_CPUTIME_ID) - start));
  }

 private:
  clockid_t clock_;
  double share_;
  double burst_;
  double credit_;
  double updated_ = 0;
};

}  // namespace allocator::core
