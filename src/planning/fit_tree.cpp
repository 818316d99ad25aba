#include "planning/fit_tree.hpp"

#include <algorithm>

namespace allocator::core::planning {
namespace {

constexpr size_t kLeafSize = 16;

}  // namespace

FitTree::FitTree(const Instance& instance, Budget& budget)
    : instance_(instance), budget_(budget), point_of_(instance.count(), kNone) {
  for (Index i = 0; i < instance.count(); ++i) {
    if (!instance[i].is_fixed()) points_.push_back({instance[i].hull, key_of(i, 0)});
  }
  while (leaves_ * kLeafSize < points_.size()) leaves_ *= 2;
  nodes_.resize(2 * leaves_);
  const size_t count = points_.size();
  build(1, 0, leaves_ * kLeafSize);
  for (Index point = 0; point < count; ++point) point_of_[item_of(points_[point].key)] = point;
  points_.resize((count + kLeafSize - 1) / kLeafSize * kLeafSize);
}

/// Builds the node for the points from `begin` to `end`. The last nodes may have fewer points.
void FitTree::build(size_t node, size_t begin, size_t end) {
  const auto at = [&](size_t i) { return points_.begin() + std::min(i, points_.size()); };
  Run inner{0, UINT32_MAX}, outer{UINT32_MAX, 0};
  std::for_each(at(begin), at(end), [&](const Point& point) {
    inner = {std::max(inner.first, point.hull.first), std::min(inner.last, point.hull.last)};
    outer = {std::min(outer.first, point.hull.first), std::max(outer.last, point.hull.last)};
  });
  nodes_[node] = {inner, outer, 0};
  if (node >= leaves_ || begin >= points_.size()) return;

  // The order is total, so each half is the same set with any standard library.
  const bool by_first = inner.first - outer.first >= outer.last - inner.last;
  const auto rank = [by_first](const Point& point) {
    return uint64_t{by_first ? point.hull.first : point.hull.last} << 32 | item_of(point.key);
  };
  const size_t middle = begin + (end - begin) / 2;
  std::nth_element(at(begin), at(middle), at(end),
                   [&](const Point& a, const Point& b) { return rank(a) < rank(b); });
  budget_.spend(10 * (at(end) - at(begin)));
  build(2 * node, begin, middle);
  build(2 * node + 1, middle, end);
}

void FitTree::fill(const std::vector<uint32_t>& priorities) {
  for (Index i = 0; i < instance_.count(); ++i) {
    if (point_of_[i] != kNone) points_[point_of_[i]].key = key_of(i, priorities[i]);
  }
  for (size_t leaf = 0; leaf < points_.size() / kLeafSize; ++leaf) {
    nodes_[leaves_ + leaf].best = best_of_leaf(leaf);
  }
  for (size_t node = leaves_; node-- > 1;) {
    nodes_[node].best = std::max(nodes_[2 * node].best, nodes_[2 * node + 1].best);
  }
  budget_.spend(5 * points_.size());
}

Index FitTree::take_best(Run stretch) {
  const auto is_inside = [stretch](Run run) {
    return (run.first >= stretch.first) & (run.last <= stretch.last);
  };
  Key best = 0;
  Work work = 30;
  size_t waiting[64] = {1};
  for (size_t count = 1; count != 0; work += 7) {
    const size_t node = waiting[--count];
    const Node& box = nodes_[node];
    if (box.best <= best || !is_inside(box.inner)) continue;
    if (is_inside(box.outer)) {
      best = box.best;
    } else if (node >= leaves_) {
      const Point* point = &points_[(node - leaves_) * kLeafSize];
      for (size_t i = 0; i < kLeafSize; ++i) {
        best = std::max(best, point[i].key & -Key{is_inside(point[i].hull) != 0});
      }
      work += kLeafSize;
    } else {
      const size_t better = 2 * node + (nodes_[2 * node + 1].best > nodes_[2 * node].best);
      waiting[count] = better ^ 1;
      count += is_inside(nodes_[better ^ 1].inner);
      waiting[count] = better;
      count += is_inside(nodes_[better].inner);
    }
  }
  budget_.spend(work);
  if (best == 0) return kNone;
  set(item_of(best), 0);
  return item_of(best);
}

void FitTree::put_back(Index item, uint32_t priority) { set(item, key_of(item, priority)); }

void FitTree::set(Index item, Key key) {
  points_[point_of_[item]].key = key;
  size_t node = leaves_ + point_of_[item] / kLeafSize;
  for (Key best = best_of_leaf(node - leaves_); node != 0 && nodes_[node].best != best; node /= 2) {
    nodes_[node].best = best;
    best = std::max(best, nodes_[node ^ 1].best);
  }
}

FitTree::Key FitTree::best_of_leaf(size_t leaf) const {
  Key best = 0;
  for (size_t i = 0; i < kLeafSize; ++i) best = std::max(best, points_[leaf * kLeafSize + i].key);
  return best;
}

}  // namespace allocator::core::planning
