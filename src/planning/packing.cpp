#include "planning/packing.hpp"

#include <algorithm>

#include "planning/bounds.hpp"

namespace allocator::core::planning {

Packing::Packing(const Instance& instance, const Overlaps& overlaps, Budget& budget)
    : instance_(instance),
      overlaps_(overlaps),
      budget_(budget),
      loads_(instance.sum_by_instant([&](const Item& item) { return instance.padded(item); })),
      top_padding_(greatest_padding(instance)),
      lowest_(instance.count()),
      resting_(instance.count()),
      floor_(instance.instants()),
      ceiling_(instance.instants()),
      witness_(instance.instants()) {}

bool Packing::reset(Bytes target) {
  target_ = target;
  trail_.clear();
  remaining_ = loads_;
  for (Index i = 0; i < instance_.count(); ++i) {
    const Item& item = instance_[i];
    lowest_[i] = resting_[i] = item.is_fixed() ? item.fixed : clear_of_fixed(i, 0);
    if (lowest_[i] + item.size > target) return false;
  }
  for (Instant t = 0; t < instance_.instants(); ++t) {
    ceiling_[t] = (target + top_padding_[t]) / instance_.grain() * instance_.grain();
    witness_[t] = *overlaps_.live_at(t).from;
    floor_[t] = 0;
    if (remaining_[t] > ceiling_[t]) return false;
  }
  budget_.spend(20 * instance_.count());
  stale_ = {0, instance_.instants()};
  return raise_floors();
}

bool Packing::place(Index i) {
  const Item& item = instance_[i];
  const Bytes offset = lowest_[i], top = offset + item.size, padded = instance_.padded(item);
  stale_ = item.hull;
  conflict_ = item.hull.first;
  set(lowest_[i], kNowhere);
  for (const Run run : instance_.runs(item)) {
    for (Instant t = run.first; t < run.last; ++t) {
      set(remaining_[t], remaining_[t] - padded);
      set(floor_[t], offset + padded);
      witness_[t] = i;
    }
  }
  // A peer that is ruled out at this offset cannot lie directly on this item either, because the
  // two could then swap.
  peers_to_lift_.clear();
  for (const Index peer : overlaps_.peers_of(i)) {
    if (instance_.is_plain() && lowest_[peer] > offset && lowest_[peer] <= top)
      peers_to_lift_.push_back(peer);
  }
  budget_.spend(20 + 2 * overlaps_.live_with(i).size());
  for (const Index other : overlaps_.live_with(i)) {
    if (resting_[other] >= top || is_placed(other)) continue;
    if (instance_[other].is_fixed()) return false;
    set(resting_[other], clear_of_fixed(other, top));
    if (resting_[other] > lowest_[other] && !raise(other, resting_[other])) return false;
  }
  return std::all_of(peers_to_lift_.begin(), peers_to_lift_.end(),
                     [&](Index peer) { return lift(peer); }) &&
         raise_floors();
}

bool Packing::rule_out(Index i) {
  const Bytes offset = lowest_[i];
  stale_ = instance_[i].hull;
  conflict_ = stale_.first;
  if (instance_[i].is_fixed() || !lift(i)) return false;
  for (const Index peer : overlaps_.peers_of(i)) {
    if (lowest_[peer] == offset && instance_[peer].size == instance_[i].size && !lift(peer))
      return false;
  }
  return raise_floors();
}

void Packing::undo(size_t mark) {
  budget_.spend(3 * (trail_.size() - mark));
  for (; trail_.size() > mark; trail_.pop_back()) *trail_.back().entry = trail_.back().before;
}

Bytes Packing::clear_of_fixed(Index i, Bytes offset) {
  const Item& item = instance_[i];
  offset = item.aligned(offset);
  if (instance_.is_plain()) return offset;
  budget_.spend(2 + overlaps_.fixed_with(i).size());
  for (const Index other : overlaps_.fixed_with(i)) {
    const Item& fixed = instance_[other];
    if (fixed.fixed >= offset + item.size) break;
    if (fixed.fixed + fixed.size > offset) offset = item.aligned(fixed.fixed + fixed.size);
  }
  return offset;
}

bool Packing::raise(Index i, Bytes offset) {
  const Item& item = instance_[i];
  set(lowest_[i], offset);
  stale_ = {std::min(stale_.first, item.hull.first), std::max(stale_.last, item.hull.last)};
  return offset <= target_ && offset + item.size <= target_;
}

/// An item that is ruled out at its lowest offset must rest on an unplaced item, so it rises to the
/// least top that one of those can have.
bool Packing::lift(Index i) {
  Bytes least_top = kNowhere;
  for (const Index other : overlaps_.live_with(i)) {
    if (lowest_[other] < least_top)
      least_top = std::min(least_top, lowest_[other] + instance_[other].size);
  }
  budget_.spend(10 + 2 * overlaps_.live_with(i).size());
  return least_top <= target_ && raise(i, clear_of_fixed(i, std::max(least_top, lowest_[i] + 1)));
}

bool Packing::raise_floors() {
  Work work = stale_.last - stale_.first;
  bool fits = true;
  for (Instant t = stale_.first; t < stale_.last && fits; ++t) {
    const Bytes before = floor_[t];
    if (lowest_[witness_[t]] == before) continue;
    Bytes floor = kNowhere;
    Index witness = witness_[t];
    const Slice<Index> live = overlaps_.live_at(t);
    const Index* item = live.to;
    while (item != live.from && floor != before) {
      const Bytes lowest = lowest_[*--item];
      witness = lowest < floor ? *item : witness;
      floor = std::min(floor, lowest);
    }
    work += 8 + (live.to - item);
    witness_[t] = witness;
    if (floor != before) set(floor_[t], floor);
    fits = floor == kNowhere || floor + remaining_[t] <= ceiling_[t];
    conflict_ = t;
  }
  budget_.spend(work);
  return fits;
}

}  // namespace allocator::core::planning
