#include "arena/common/faults.hpp"

#include <cinttypes>
#include <cstdio>
#include <utility>

namespace allocator::core {
namespace {

/// A fault in a loop must not fill a log.
constexpr uint64_t kMostShown = 20;

}  // namespace

void Faults::add(const std::string& message) {
  if (count_ - taken_ > kMostShown) return;
  std::fprintf(stderr, "allocator: %s\n", message.c_str());
  if (count_ - taken_ == kMostShown)
    std::fputs("allocator: further faults are only counted\n", stderr);
  messages_ += message + "\n";
}

std::string Faults::take_messages() {
  const uint64_t fresh = count_ - taken_;
  if (fresh > kMostShown) messages_ += "and " + std::to_string(fresh - kMostShown) + " more\n";
  taken_ = count_;
  return std::exchange(messages_, {});
}

void Faults::print_unshown() const noexcept {
  if (count_ - taken_ <= kMostShown) return;
  std::fprintf(stderr, "allocator: and %" PRIu64 " more\n", count_ - taken_ - kMostShown);
}

}  // namespace allocator::core
