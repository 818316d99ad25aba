#pragma once

#include <cstdint>
#include <string>

namespace allocator::core {

/// The misuses that an arena has seen. They are found where no error can be returned, as in a free,
/// so each is printed at once and kept for the next check. Not thread-safe.
class Faults {
 public:
  /// `describe` returns the message, and is called here because building it can fail.
  template <typename Describe>
  void report(Describe describe) noexcept {
    ++count_;
    try {
      add(describe());
    } catch (const std::exception&) {  // The fault is still counted.
    }
  }

  /// The messages since the last call, one a line.
  std::string take_messages();

  /// Prints how many faults since then were only counted, if any were.
  void print_unshown() const noexcept;

  uint64_t count() const noexcept { return count_; }

 private:
  void add(const std::string& message);

  uint64_t count_ = 0;
  uint64_t taken_ = 0;
  std::string messages_;
};

}  // namespace allocator::core
