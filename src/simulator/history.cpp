#include "simulator/history.hpp"

#include <algorithm>

namespace allocator::simulator {

using core::Interval;

std::optional<Access> History::conflict(Interval range, bool writes, const Clock& now) const {
  auto segment = segments_.upper_bound(range.begin);
  if (segment != segments_.begin() && std::prev(segment)->second.end > range.begin) --segment;
  for (; segment != segments_.end() && segment->first < range.end; ++segment) {
    for (const Access& access : segment->second.accesses) {
      if ((writes || access.writes) && now[access.queue] < access.tick) return access;
    }
  }
  return std::nullopt;
}

void History::record(Interval range, const Access& access) {
  if (access.writes) {
    forget(range);
    segments_.emplace(range.begin, Segment{range.end, {access}});
    return;
  }
  split(range.end);
  auto segment = split(range.begin);
  for (uintptr_t at = range.begin; at < range.end; at = segment++->second.end) {
    if (segment == segments_.end() || segment->first > at) {
      const uintptr_t end =
          segment == segments_.end() ? range.end : std::min(range.end, segment->first);
      segment = segments_.emplace_hint(segment, at, Segment{end, {}});
    }
    std::vector<Access>& accesses = segment->second.accesses;
    const auto earlier = std::find_if(accesses.begin(), accesses.end(), [&](const Access& other) {
      return !other.writes && other.queue == access.queue;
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
  segments_.erase(first, split(range.end));
}

void History::prune(const Clock& host) {
  if (segments_.size() < prune_at_) return;
  const auto settled = [&](const Access& access) { return host[access.queue] >= access.tick; };
  for (auto segment = segments_.begin(); segment != segments_.end();) {
    const std::vector<Access>& accesses = segment->second.accesses;
    segment = std::all_of(accesses.begin(), accesses.end(), settled) ? segments_.erase(segment)
                                                                     : ++segment;
  }
  prune_at_ = 2 * segments_.size() + 1024;
}

History::Segments::iterator History::split(uintptr_t address) {
  const auto next = segments_.lower_bound(address);
  if (next == segments_.begin()) return next;
  Segment& before = std::prev(next)->second;
  if (before.end <= address) return next;
  const auto rest = segments_.emplace_hint(next, address, before);
  before.end = address;
  return rest;
}

}  // namespace allocator::simulator
