// Blocks that can tell whether anyone else has written to them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <random>

#include "base/size.hpp"

struct Patterned {
  uintptr_t address = 0;
  size_t size = 0;
  uint64_t seed = 0;
  bool every_byte = false;

  void write() const {
    sample(size, [&](unsigned char& byte, size_t offset) { byte = expected(offset); });
  }

  /// Whether the first `count` bytes are as write() left them.
  bool is_intact(size_t count = SIZE_MAX) const {
    bool intact = true;
    sample(count, [&](unsigned char& byte, size_t offset) { intact &= byte == expected(offset); });
    return intact;
  }

  /// Reads every byte, since an earlier block may have written anywhere.
  bool is_zero() const {
    const auto* bytes = reinterpret_cast<const char*>(address);
    return size == 0 || (bytes[0] == 0 && std::memcmp(bytes, bytes + 1, size - 1) == 0);
  }

 private:
  /// Never zero, so that a lost page shows.
  unsigned char expected(size_t offset) const {
    return static_cast<unsigned char>(((seed + offset) * 0x9e3779b97f4a7c15 >> 56) | 1);
  }

  /// Unless every byte: both ends, every line of the first 16 KiB, and after that every 16 KiB.
  template <typename Visit>
  void sample(size_t count, Visit visit) const {
    auto* bytes = reinterpret_cast<unsigned char*>(address);
    const size_t end = std::min(size, count);
    for (size_t i = 0; i < end; i += every_byte ? 1 : i < 16384 ? 64 : 16384) visit(bytes[i], i);
    if (size != 0 && size <= count) visit(bytes[size - 1], size - 1);
  }
};

/// Spread evenly over the orders of magnitude below 2^bits, zero included.
inline size_t random_size(std::mt19937_64& random, unsigned bits) {
  return random() % (size_t{1} << (1 + random() % bits));
}
