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
  TimeBudget(double share, double burst_seconds)
      : share_(share), burst_(burst_seconds), credit_(burst_seconds) {}

  bool has_credit() noexcept {
    const double now = read_clock();
    credit_ = std::min(burst_, credit_ + share_ * (now - updated_));
    updated_ = now;
    return credit_ > 0;
  }

  /// Charges processor time, so that being descheduled costs nothing.
  template <typename Work>
  void spend(Work work) {
    const double start = read_clock(CLOCK_THREAD_CPUTIME_ID);
    work();
    credit_ = std::max(-burst_, credit_ - (read_clock(CLOCK_THREAD_CPUTIME_ID) - start));
  }

 private:
  double share_;
  double burst_;
  double credit_;
  double updated_ = 0;
};

}  // namespace allocator::core
