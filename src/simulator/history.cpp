#include "simulator/history.hpp"

#include <algorithm>

namespace allocator::simulator {

using core::Interval;

std::optional<Access> History::conflict(Interval range, bool writes, const Clock& now) const {
  auto cell = cells_.upper_bound(range.begin);
  if (cell != cells_.begin() && std::prev(cell)->second.end > range.begin) --cell;
  for (; cell != cells_.end() && cell->first < range.end; ++cell) {
    for (const Access& access : cell->second.accesses) {
      if ((writes || access.writes) && now[access.lane] < access.tick) return access;
    }
  }
  return std::nullopt;
}

void History::record(Interval range, const Access& access) {
  if (access.writes) {
    forget(range);
    cells_.emplace(range.begin, Cell{range.end, {access}});
    return;
  }
  split(range.end);
  auto cell = split(range.begin);
  for (uintptr_t at = range.begin; at < range.end; at = cell++->second.end) {
    if (cell == cells_.end() || cell->first > at) {
      const uintptr_t end = cell == cells_.end() ? range.end : std::min(range.end, cell->first);
      cell = cells_.emplace_hint(cell, at, Cell{end, {}});
    }
    std::vector<Access>& accesses = cell->second.accesses;
    const auto earlier = std::find_if(accesses.begin(), accesses.end(), [&](const Access& other) {
      return !other.writes && other.lane == access.lane;
    });
    if (earlier == accesses.end()) {
      accesses.push_back(access);
    } else {
      *earlier = access;
    }
  }
}

void History::forget(Interval range) {
  const auto first = split(range.begin);
  cells_.erase(first, split(range.end));
}

void History::prune(const Clock& host) {
  if (cells_.size() < prune_at_) return;
  const auto settled = [&](const Access& access) { return host[access.lane] >= access.tick; };
  for (auto cell = cells_.begin(); cell != cells_.end();) {
    const std::vector<Access>& accesses = cell->second.accesses;
    cell = std::all_of(accesses.begin(), accesses.end(), settled) ? cells_.erase(cell) : ++cell;
  }
  prune_at_ = 2 * cells_.size() + 1024;
}

History::Cells::iterator History::split(uintptr_t address) {
  const auto next = cells_.lower_bound(address);
  if (next == cells_.begin()) return next;
  Cell& before = std::prev(next)->second;
  if (before.end <= address) return next;
  const auto rest = cells_.emplace_hint(next, address, before);
  before.end = address;
  return rest;
}

}  // namespace allocator::simulator
