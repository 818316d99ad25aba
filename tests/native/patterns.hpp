// Blocks that can tell whether anyone else has written to them.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <random>

#include "base/size.hpp"

struct Patterned {
  uintptr_t address = 0;
  size_t size = 0;
  uint64_t seed = 0;
  bool every_byte = false;
  /// With none given, half of all blocks are written on every page, and so earn huge pages.
  size_t stride = 0;

  void write() const {
    sample(size, [&](unsigned char& byte, size_t offset) { byte = expected(offset); });
  }

  /// Whether the first `count` bytes are as write() left them.
  bool is_intact(size_t count = SIZE_MAX) const {
    bool intact = true;
    sample(count, [&](unsigned char& byte, size_t offset) { intact &= byte == expected(offset); });
    return intact;
  }

  /// An earlier block may have written anywhere, so this reads all but the pages that are absent.
  bool is_zero() const {
    using namespace allocator::core;
    const Interval block{address, address + size};
    if (size < 256 * KiB) return holds_zeros(block);
    const auto page = static_cast<size_t>(getpagesize());
    std::array<unsigned char, 512> resident;
    for (uintptr_t at = align_down(address, page); at < block.end;) {
      const size_t count = std::min(resident.size(), (block.end - at + page - 1) / page);
      if (mincore(as_pointer(at), count * page, resident.data()) != 0) return false;
      for (size_t i = 0; i < count; ++i, at += page) {
        if ((resident[i] & 1) != 0 && !holds_zeros(block.within({at, at + page}))) return false;
      }
    }
    return true;
  }

 private:
  static bool holds_zeros(allocator::core::Interval range) {
    const auto* bytes = reinterpret_cast<const char*>(range.begin);
    return range.empty() || (bytes[0] == 0 && std::memcmp(bytes, bytes + 1, range.size() - 1) == 0);
  }

  /// The pattern is never zero, so that a lost page shows.
  unsigned char expected(size_t offset) const {
    return static_cast<unsigned char>(((seed + offset) * 0x9e3779b97f4a7c15 >> 56) | 1);
  }

  /// A sampled block has its pattern at both ends, on every line of the first 16 KiB, and after
  /// that every stride.
  template <typename Visit>
  void sample(size_t count, Visit visit) const {
    auto* bytes = reinterpret_cast<unsigned char*>(address);
    const size_t end = std::min(size, count);
    const size_t step = stride != 0 ? stride : seed % 2 != 0 ? 4096 : 16384;
    for (size_t i = 0; i < end; i += every_byte ? 1 : i < 16384 ? 64 : step) visit(bytes[i], i);
    if (size != 0 && size <= count) visit(bytes[size - 1], size - 1);
  }
};

/// Sizes are spread evenly over the orders of magnitude below 2^bits, zero included.
inline size_t random_size(std::mt19937_64& random, unsigned bits) {
  return random() % (size_t{1} << (1 + random() % bits));
}
