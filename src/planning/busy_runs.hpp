#pragma once

#include <vector>

#include "base/size.hpp"
#include "planning/instance.hpp"

namespace allocator::core::planning {

/// Disjoint runs of instants, and the free stretches between them. The instants at which runs begin
/// are bits, with a second level of bits for the words that have any.
class BusyRuns {
 public:
  explicit BusyRuns(Instant instants)
      : words_((instants + 1) / 64 + 1), summary_(words_.size() / 64 + 1), last_(instants + 2) {
    // Instant t is stored at index t + 1, which leaves room for a sentinel at each end.
    mark(0);
    mark(instants + 1);
  }

  void add(Run run) {
    mark(run.first + 1);
    last_[run.first + 1] = run.last;
  }

  void remove(Run run) {
    const size_t word = (run.first + 1) / 64;
    if ((words_[word] &= ~bit(run.first + 1)) == 0) summary_[word / 64] &= ~bit(word);
  }

  /// Returns the free stretch around `instant`, or an empty one if `instant` is busy.
  Run free_stretch_at(Instant instant) const {
    const Instant first = last_[at_or_before(instant + 1)];
    return {first, first > instant ? first : static_cast<Instant>(after(instant + 1) - 1)};
  }

 private:
  static uint64_t bit(size_t place) { return uint64_t{1} << place % 64; }
  static uint64_t below(size_t place) { return bit(place) - 1; }
  static uint64_t above(size_t place) { return ~(bit(place) | below(place)); }

  void mark(size_t place) {
    words_[place / 64] |= bit(place);
    summary_[place / 64 / 64] |= bit(place / 64);
  }

  size_t at_or_before(size_t place) const {
    size_t word = place / 64, group = word / 64;
    if (const uint64_t bits = words_[word] & ~above(place)) return word * 64 + floor_log2(bits);
    uint64_t words = summary_[group] & below(word);
    while (words == 0) words = summary_[--group];
    word = group * 64 + floor_log2(words);
    return word * 64 + floor_log2(words_[word]);
  }

  size_t after(size_t place) const {
    size_t word = place / 64, group = word / 64;
    if (const uint64_t bits = words_[word] & above(place)) return word * 64 + __builtin_ctzll(bits);
    uint64_t words = summary_[group] & above(word);
    while (words == 0) words = summary_[++group];
    word = group * 64 + __builtin_ctzll(words);
    return word * 64 + __builtin_ctzll(words_[word]);
  }

  std::vector<uint64_t> words_;
  std::vector<uint64_t> summary_;
  std::vector<Instant> last_;
};

}  // namespace allocator::core::planning
