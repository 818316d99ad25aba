#include "planning/occupancy.hpp"

#include <algorithm>
#include <tuple>

#include "base/size.hpp"

namespace allocator::core::planning {
namespace {

constexpr unsigned kLevelShift = 3;

}  // namespace

Occupancy::Occupancy(const Instance& instance, Budget& budget)
    : instance_(instance), budget_(budget) {
  std::vector<const Item*> fixed;
  uint64_t log_lengths = 0;
  for (const Item& item : instance.items()) {
    log_lengths += floor_log2(item.hull.last - item.hull.first);
    if (item.is_fixed()) fixed.push_back(&item);
    if (!item.is_fixed()) smallest_ = std::min(smallest_, item.size);
  }
  auto shift = static_cast<unsigned>(log_lengths / (instance.count() + 1) + 3);
  for (; levels_.empty() || instance.instants() >> levels_.back().shift != 0;
       shift += kLevelShift) {
    levels_.push_back({shift, {}});
  }
  // In this order every list grows at its end.
  std::sort(fixed.begin(), fixed.end(), [](const Item* a, const Item* b) {
    return std::tie(a->fixed, a) < std::tie(b->fixed, b);
  });
  for (const Item* item : fixed) add(*item, item->fixed);
}

void Occupancy::add(const Item& item, Bytes offset) {
  for (const Run run : instance_.runs(item)) {
    Level* level = levels_.data();
    while ((run.last - run.first) >> level->shift >> kLevelShift != 0) ++level;
    level->buckets.resize((instance_.instants() >> level->shift) + 1);
    for (Instant i = run.first >> level->shift; i <= (run.last - 1) >> level->shift; ++i) {
      std::vector<Place>& list = level->buckets[i];
      const auto above = std::upper_bound(list.begin(), list.end(), offset,
                                          [](Bytes a, const Place& b) { return a < b.offset; });
      budget_.spend(100 + (list.end() - above));
      // Weights that all live alike become one place, where the holes between them are useless.
      Place* below = above != list.begin() ? &above[-1] : nullptr;
      if (below != nullptr && below->run.first == run.first && below->run.last == run.last &&
          offset < below->top + smallest_) {
        below->top = std::max(below->top, offset + item.size);
      } else {
        list.insert(above, {offset, offset + item.size, run});
      }
    }
  }
}

Bytes Occupancy::lowest_fit(const Item& item, Bytes offset) {
  cursors_.clear();
  for (const Run run : instance_.runs(item)) {
    for (const Level& level : levels_) {
      if (level.buckets.empty()) continue;
      for (Instant i = run.first >> level.shift; i <= (run.last - 1) >> level.shift; ++i) {
        const std::vector<Place>& list = level.buckets[i];
        if (!list.empty()) cursors_.push_back({{list.data(), list.data() + list.size()}, run});
      }
    }
  }

  // Merges the lists, as far as the first hole that is large enough.
  const auto is_higher = [](const Cursor& a, const Cursor& b) {
    return a.ahead.from->offset > b.ahead.from->offset;
  };
  std::make_heap(cursors_.begin(), cursors_.end(), is_higher);
  Work work = 60 + 50 * cursors_.size();
  offset = item.aligned(offset);
  while (!cursors_.empty() && cursors_.front().ahead.from->offset < offset + item.size) {
    std::pop_heap(cursors_.begin(), cursors_.end(), is_higher);
    auto& [ahead, run] = cursors_.back();
    const Place* place = ahead.from;
    for (; place != ahead.to && place->offset < offset + item.size; ++place) {
      const Bytes top =
          (place->run.first < run.last) & (run.first < place->run.last) ? place->top : 0;
      offset = item.aligned(std::max(offset, top));
    }
    work += 20 + 2 * (place - ahead.from);
    ahead.from = place;
    place == ahead.to ? cursors_.pop_back()
                      : std::push_heap(cursors_.begin(), cursors_.end(), is_higher);
  }
  budget_.spend(work);
  return offset;
}

void Occupancy::prefetch(Run sooner, Run later) const {
  for (const Level& level : levels_) {
    if (level.buckets.empty()) continue;
    __builtin_prefetch(&level.buckets[later.first >> level.shift]);
    for (const Instant end : {sooner.first, sooner.last - 1}) {
      const std::vector<Place>& list = level.buckets[end >> level.shift];
      for (size_t i = 0; i < std::min<size_t>(list.size(), 128); i += 64 / sizeof(Place))
        __builtin_prefetch(&list[i]);
    }
  }
}

Offsets greedy_by_size(const Instance& instance, Bytes ceiling, Budget& budget) {
  Offsets offsets(instance.count());
  std::vector<std::tuple<Bytes, uint32_t, Index>> order;
  for (Index i = 0; i < instance.count(); ++i) {
    offsets[i] = instance[i].fixed;
    if (!instance[i].is_fixed())
      order.emplace_back(~instance[i].size, ~instance[i].log_duration, i);
  }
  std::sort(order.begin(), order.end());
  budget.spend(100 * order.size());

  Occupancy occupancy(instance, budget);
  for (size_t rank = 0; rank < order.size(); ++rank) {
    // By size is at random in time, so a large instance would wait for memory at every step.
    const auto coming = [&](size_t steps) {
      return std::get<2>(order[std::min(rank + steps, order.size() - 1)]);
    };
    __builtin_prefetch(&instance[coming(8)].size);
    __builtin_prefetch(&instance[coming(8)].hull);
    __builtin_prefetch(instance.runs(instance[coming(4)]).from);
    occupancy.prefetch(instance[coming(1)].hull, instance[coming(4)].hull);

    const Index i = coming(0);
    offsets[i] = occupancy.lowest_fit(instance[i], 0);
    if (offsets[i] + instance[i].size >= ceiling) return {};
    occupancy.add(instance[i], offsets[i]);
  }
  return offsets;
}

}  // namespace allocator::core::planning
