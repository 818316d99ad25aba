#include "planning/bounds.hpp"

#include <algorithm>
#include <queue>

namespace allocator::core::planning {

Bounds find_bounds(const Instance& instance) {
  Bounds bounds;
  if (instance.count() == 0) return bounds;
  const auto loads = instance.sum_by_instant([](const Item& item) { return item.size; });
  const auto fullest = std::max_element(loads.begin(), loads.end());
  bounds = {*fullest, static_cast<Instant>(fullest - loads.begin()), *fullest};

  for (const Item& item : instance.items()) {
    const Bytes lowest = item.is_fixed() ? item.fixed : item.phase;
    bounds.least_size = std::max(bounds.least_size, lowest + item.size);
  }
  if (instance.grain() == 1) return bounds;
  const auto padded =
      instance.sum_by_instant([&](const Item& item) { return instance.padded(item); });
  const auto top_padding = greatest_padding(instance);
  for (Instant t = 0; t < instance.instants(); ++t) {
    bounds.least_size = std::max(bounds.least_size, padded[t] - top_padding[t]);
  }
  return bounds;
}

std::vector<Bytes> greatest_padding(const Instance& instance) {
  std::vector<Bytes> greatest(instance.instants());
  if (instance.grain() == 1) return greatest;
  struct Padding {
    Run run;
    Bytes bytes;
    bool operator<(const Padding& other) const { return bytes < other.bytes; }
  };
  std::vector<Padding> coming;
  for (const Item& item : instance.items()) {
    for (const Run run : instance.runs(item))
      coming.push_back({run, instance.padded(item) - item.size});
  }
  std::sort(coming.begin(), coming.end(),
            [](const Padding& a, const Padding& b) { return a.run.first > b.run.first; });
  std::priority_queue<Padding> begun;
  for (Instant t = 0; t < instance.instants(); ++t) {
    for (; !coming.empty() && coming.back().run.first == t; coming.pop_back())
      begun.push(coming.back());
    while (begun.top().run.last <= t) begun.pop();
    greatest[t] = begun.top().bytes;
  }
  return greatest;
}

}  // namespace allocator::core::planning
