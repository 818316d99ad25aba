#include "planning/skyline.hpp"

#include <algorithm>

namespace allocator::core::planning {

Skyline::Skyline(const Instance& instance, Budget& budget)
    : instance_(instance),
      budget_(budget),
      unplaced_(instance, budget),
      busy_(instance.instants()) {
  const auto& items = instance.items();
  if (std::any_of(items.begin(), items.end(), [](const Item& item) { return item.is_fixed(); })) {
    fixed_.emplace(instance, budget);
  }
}

Offsets Skyline::sweep(const std::vector<uint32_t>& priorities) {
  offsets_.resize(instance_.count());
  for (Index i = 0; i < instance_.count(); ++i) offsets_[i] = instance_[i].fixed;
  unplaced_.fill(priorities);
  fill({0, instance_.instants()}, 0);

  std::vector<Instant> changed;
  while (!events_.empty()) {
    const Bytes height = events_.top().height;
    for (; !events_.empty() && events_.top().height == height; events_.pop()) {
      const Index i = events_.top().item;
      if (offsets_[i] == kNowhere) {
        unplaced_.put_back(i, priorities[i]);
        changed.push_back(instance_[i].hull.first);
        continue;
      }
      for (const Run run : instance_.runs(instance_[i])) {
        busy_.remove(run);
        changed.push_back(run.first);
      }
    }
    Run filled{};
    for (const Instant instant : changed) {
      if (!filled.overlaps({instant, instant + 1}))
        fill(filled = busy_.free_stretch_at(instant), height);
    }
    changed.clear();
  }
  return std::move(offsets_);
}

void Skyline::fill(Run whole, Bytes height) {
  for (stretches_.push_back(whole); !stretches_.empty();) {
    const Run stretch = stretches_.back();
    const Index i = stretch.first < stretch.last ? unplaced_.take_best(stretch) : FitTree::kNone;
    if (i == FitTree::kNone) {
      stretches_.pop_back();
      continue;
    }
    budget_.spend(30 + 8 * floor_log2(events_.size() + 1));
    const Item& item = instance_[i];
    const Bytes offset = item.aligned(height);
    if (const Bytes clear = fixed_ ? fixed_->lowest_fit(item, offset) : offset; clear != offset) {
      events_.push({clear, i});
      continue;
    }
    offsets_[i] = offset;
    events_.push({offset + instance_.padded(item), i});
    for (const Run run : instance_.runs(item)) {
      busy_.add(run);
      stretches_.back().last = run.first;
      stretches_.push_back({run.last, stretch.last});
    }
  }
}

}  // namespace allocator::core::planning
