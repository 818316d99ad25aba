#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "arena/ranges.hpp"
#include "base/size.hpp"

namespace allocator::core {

/// Blocks of very different sizes are kept apart, or a small survivor would pin a large page.
enum class Zone { fine, medium, large };

/// The state of 64 pages, one bit each.
struct PageBits {
  uint64_t backed;     ///< counted in reserved_bytes
  uint64_t used;       ///< some block overlaps it
  uint64_t aged;       ///< no block came or went since the last round of ageing
  uint64_t shared;     ///< used at the last fork, so another process may map it too
  uint64_t displaced;  ///< a page was moved here, which splits the system's mapping
  uint64_t hollow;     ///< parts of it have been released

  uint64_t idle() const { return backed & ~used; }
};

using PageFlag = uint64_t PageBits::*;

/// One reservation of addresses, and the state of its pages. A `select` is a function from PageBits
/// to the bits of the pages that it wants.
class Region {
 public:
  Region(Interval addresses, Zone zone, size_t page_size)
      : addresses(addresses),
        zone(zone),
        page_size(page_size),
        open_end(addresses.begin),
        page_shift_(floor_log2(page_size)),
        bits_((addresses.size() / page_size + 63) / 64) {}

  const Interval addresses;
  const Zone zone;
  const size_t page_size;
  uintptr_t open_end;
  Range* first_range = nullptr;
  /// Some of its addresses were lost, so it serves no new block and is never unreserved.
  bool damaged = false;
  /// It is the caller's, and stays as long as the arena.
  bool given = false;
  size_t pool = 0;

  Interval open_pages() const { return pages_within({addresses.begin, open_end}); }

  Interval pages_touched(Interval bytes) const {
    return pages_within({align_down(bytes.begin, page_size), align_up(bytes.end, page_size)});
  }

  Interval pages_within(Interval bytes) const {
    return {(bytes.begin - addresses.begin + page_size - 1) >> page_shift_,
            (bytes.end - addresses.begin) >> page_shift_};
  }

  uintptr_t address_of(size_t page) const { return addresses.begin + (page << page_shift_); }
  Interval addresses_of(Interval pages) const {
    return {address_of(pages.begin), address_of(pages.end)};
  }

  bool test(PageFlag flag, size_t page) const {
    return (bits_[page / 64].*flag >> (page % 64)) & 1;
  }

  /// Calls `visit(bits, mask)` for each word that `pages` overlaps.
  template <typename Visit>
  void visit(Interval pages, Visit visit) {
    for (size_t page = pages.begin; page < pages.end; page = align_down(page, 64) + 64) {
      const size_t count = std::min(pages.end - page, 64 - page % 64);
      visit(bits_[page / 64], (~uint64_t{0} >> (64 - count)) << (page % 64));
    }
  }

  void set(PageFlag flag, Interval pages) {
    visit(pages, [flag](PageBits& bits, uint64_t mask) { bits.*flag |= mask; });
  }

  void clear(PageFlag flag, Interval pages) {
    visit(pages, [flag](PageBits& bits, uint64_t mask) { bits.*flag &= ~mask; });
  }

  size_t count(PageFlag flag, Interval pages) {
    size_t total = 0;
    visit(pages,
          [&](PageBits& bits, uint64_t mask) { total += __builtin_popcountll(bits.*flag & mask); });
    return total;
  }

  /// The lowest run of selected pages among `pages`; empty if there is none.
  template <typename Select>
  Interval first_run(Interval pages, Select select) const {
    const size_t begin = find(pages, select);
    return {begin, find({begin, pages.end}, [&](const PageBits& bits) { return ~select(bits); })};
  }

  /// Calls `act(run)` for each run of selected pages among `pages`.
  template <typename Select, typename Act>
  void for_each_run(Interval pages, Select select, Act act) const {
    for (Interval run; !(run = first_run(pages, select)).empty(); pages.begin = run.end) act(run);
  }

  /// The highest run of idle pages that ends by `end`, cut to `longest`; empty if there is none.
  Interval last_idle_run(size_t end, size_t longest) const {
    const auto is_idle = [&](size_t page) { return (bits_[page / 64].idle() >> (page % 64)) & 1; };
    while (end > 0 && !is_idle(end - 1)) {
      end = bits_[(end - 1) / 64].idle() == 0 ? align_down(end - 1, 64) : end - 1;
    }
    size_t begin = end;
    while (begin > 0 && end - begin < longest && is_idle(begin - 1)) --begin;
    return {begin, end};
  }

 private:
  template <typename Select>
  size_t find(Interval pages, Select select) const {
    for (size_t page = pages.begin; page < pages.end; page = align_down(page, 64) + 64) {
      const uint64_t ahead = select(bits_[page / 64]) >> (page % 64);
      if (ahead != 0) return std::min(pages.end, page + __builtin_ctzll(ahead));
    }
    return pages.end;
  }

  const unsigned page_shift_;
  std::vector<PageBits> bits_;
};

}  // namespace allocator::core
