// What is behind pages of pageable memory.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "base/size.hpp"
#include "device/host_system.hpp"

namespace allocator::core::host {

/// Calls `act(page, is_resident)` for each of the whole `pages`, until it returns false. Where the
/// kernel will not tell, a page counts as absent. An absent page may still have bytes in swap.
template <typename Act>
void for_each_page(Interval pages, Act act) {
  const size_t size = page_size();
  unsigned char flags[2048];
  while (!pages.empty()) {
    const size_t count = std::min(pages.size() / size, sizeof flags);
    if (mincore(as_pointer(pages.begin), count * size, flags) != 0) std::memset(flags, 0, count);
    for (size_t i = 0; i < count; ++i, pages.begin += size) {
      if (!act(Interval{pages.begin, pages.begin + size}, (flags[i] & 1) != 0)) return;
    }
  }
}

inline bool holds_only_zeros(Interval addresses) {
  const auto* bytes = static_cast<const char*>(as_pointer(addresses.begin));
  // Comparing with a shifted copy lets memcmp's vector code do the work. Both sides stay aligned.
  constexpr char kZeros[64] = {};
  return std::memcmp(bytes, kZeros, sizeof kZeros) == 0 &&
         std::memcmp(bytes, bytes + sizeof kZeros, addresses.size() - sizeof kZeros) == 0;
}

}  // namespace allocator::core::host
