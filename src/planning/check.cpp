#include "planning/check.hpp"

#include <algorithm>
#include <map>
#include <vector>

#include "base/error.hpp"

namespace allocator::core::planning {
namespace {

using std::to_string;

/// The state of a root buffer and its aliases at one time in the sweep over events.
struct AliasGroup {
  int32_t not_ended = 0;
  int32_t alive = 0;
  int32_t in_gaps = 0;
  bool begun = false;
  const allocator_gap* own_gap = nullptr;
  /// The group's key in the map of held bytes, or ALLOCATOR_NONE if it holds none.
  int64_t held_at = ALLOCATOR_NONE;
};

struct Event {
  int64_t time;
  int32_t change;  ///< +1 or -1
  uint32_t buffer;
  const allocator_gap* gap;  ///< null for a birth or death
};

std::vector<Event> list_events(const Problem& problem, const int64_t* offsets) {
  std::vector<Event> events;
  const auto add = [&](size_t i, int64_t lower, int64_t upper, const allocator_gap* gap) {
    if (offsets[problem.root(i)] == ALLOCATOR_NONE) return;
    events.push_back({lower, +1, static_cast<uint32_t>(i), gap});
    events.push_back({upper, -1, static_cast<uint32_t>(i), gap});
  };
  for (size_t i = 0; i < problem.count(); ++i) add(i, problem.lower(i), problem.upper(i), nullptr);
  for (const allocator_gap& gap : problem.gaps()) {
    const bool holds_its_source = problem.alias(gap.buffer) >= 0 && gap.kept_from < gap.kept_to;
    if (!holds_its_source) add(gap.buffer, gap.lower, gap.upper, &gap);
  }
  std::sort(events.begin(), events.end(), [](const Event& a, const Event& b) {
    return a.time != b.time ? a.time < b.time : a.change < b.change;
  });
  return events;
}

/// Returns the range of the root's bytes that the group holds now.
std::pair<int64_t, int64_t> held_by(const AliasGroup& group, int64_t size) {
  const bool between_lives = group.alive == 0 && group.begun && group.not_ended != 0;
  if (group.alive > group.in_gaps || between_lives) return {0, size};
  if (group.own_gap != nullptr) return {group.own_gap->kept_from, group.own_gap->kept_to};
  return {0, 0};
}

std::string describe(const Problem& problem, const int64_t* offsets, size_t root, int64_t time) {
  const auto lives = [&](size_t i) { return problem.lower(i) <= time && time < problem.upper(i); };
  std::string text = name_of(root) + " (" + to_string(problem.size(root)) + " bytes at " +
                     to_string(offsets[root]);
  for (size_t i = 0; i < problem.count() && !lives(root); ++i) {
    if (problem.root(i) == root && lives(i))
      return text + ", held by its alias " + name_of(i) + ")";
  }
  return text + ")";
}

}  // namespace

std::string find_collision(const Problem& problem, const int64_t* offsets) {
  const std::vector<Event> events = list_events(problem, offsets);
  std::vector<AliasGroup> groups(problem.count());
  for (size_t i = 0; i < problem.count(); ++i) ++groups[problem.root(i)].not_ended;
  // `held` maps the first byte of each held range to its end and its root.
  std::map<int64_t, std::pair<int64_t, size_t>> held;

  for (auto now = events.begin(), next = now; now != events.end(); now = next) {
    for (; next != events.end() && next->time == now->time; ++next) {
      const size_t root = problem.root(next->buffer);
      AliasGroup& group = groups[root];
      (next->gap != nullptr ? group.in_gaps : group.alive) += next->change;
      group.begun = true;
      if (next->gap == nullptr && next->change < 0) --group.not_ended;
      if (next->buffer == root && next->gap) group.own_gap = next->change > 0 ? next->gap : nullptr;
      held.erase(group.held_at);
      group.held_at = ALLOCATOR_NONE;
    }
    for (auto event = now; event != next; ++event) {
      const size_t root = problem.root(event->buffer);
      const auto [from, to] = held_by(groups[root], problem.size(root));
      if (from == to || groups[root].held_at != ALLOCATOR_NONE) continue;
      const int64_t begin = offsets[root] + from, end = offsets[root] + to;
      const auto above = held.lower_bound(end);
      if (above != held.begin() && std::prev(above)->second.first > begin) {
        return "buffers " + describe(problem, offsets, root, now->time) + " and " +
               describe(problem, offsets, std::prev(above)->second.second, now->time) +
               " overlap at time " + to_string(now->time);
      }
      held.emplace_hint(above, begin, std::pair{end, root});
      groups[root].held_at = begin;
    }
  }
  return "";
}

void check(const Problem& problem, const int64_t* offsets, int64_t capacity) {
  const int64_t end = capacity == ALLOCATOR_NONE ? INT64_MAX : capacity;
  for (size_t i = 0; i < problem.count(); ++i) {
    const int64_t offset = offsets[i], fixed = problem.fixed(i), source = problem.alias(i);
    const auto fail = [&](const std::string& cause) {
      throw Error(ALLOCATOR_INVALID_PLAN,
                  "buffer " + name_of(i) + " at offset " + to_string(offset) + " " + cause);
    };
    if (offset < 0) fail("begins before the slab");
    if (offset > end - problem.size(i)) {
      fail("has " + to_string(problem.size(i)) + " bytes, and ends past " + to_string(end));
    }
    if (offset % problem.alignment(i) != 0) {
      fail("is not aligned to " + to_string(problem.alignment(i)));
    }
    if (fixed != ALLOCATOR_NONE && offset != fixed) fail("is fixed at " + to_string(fixed));
    if (source != ALLOCATOR_NONE && offset - problem.alias_offset(i) != offsets[source]) {
      fail("is not " + to_string(problem.alias_offset(i)) + " bytes into its source " +
           name_of(source) + ", which is at " + to_string(offsets[source]));
    }
  }
  const std::string collision = find_collision(problem, offsets);
  if (!collision.empty()) throw Error(ALLOCATOR_INVALID_PLAN, collision);
}

}  // namespace allocator::core::planning
