#include "base/lock.hpp"

#include <unistd.h>

#include "base/time_budget.hpp"

namespace allocator::core {
namespace {

constexpr double kMicrosecond = 1e-6;
constexpr double kShortestSpin = 0.25 * kMicrosecond;
constexpr double kLongestSpin = 32 * kMicrosecond;

ALLOCATOR_FAST_TLS double last_waited;

}  // namespace

void Lock::wait_and_lock() noexcept {
  // Each change of owner drags the guarded data to another core. So a thread that has waited
  // recently backs off for longer, and the holder gets many sections done in its own cache.
  double now = read_clock();
  double spin = now - last_waited < 4 * kLongestSpin ? kLongestSpin / 2 : kShortestSpin;
  const double sleep_from = now + 4 * kLongestSpin;
  do {
    if (now < sleep_from) {
      for (const double until = now + spin; now < until;) now = read_clock();
      spin = std::min(2 * spin, kLongestSpin);
    } else {
      usleep(50);
    }
  } while (held_.load(std::memory_order_relaxed) ||
           held_.exchange(true, std::memory_order_acquire));
  last_waited = read_clock();
}

}  // namespace allocator::core
