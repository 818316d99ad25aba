#include "planning/overlaps.hpp"

#include <algorithm>
#include <tuple>

namespace allocator::core::planning {
namespace {

bool are_peers(const Instance& instance, const Item& a, const Item& b) {
  const auto same = [](Run x, Run y) { return x.first == y.first && x.last == y.last; };
  const Slice<Run> ours = instance.runs(a), theirs = instance.runs(b);
  return same(a.hull, b.hull) && !a.is_fixed() && !b.is_fixed() && a.alignment == b.alignment &&
         a.phase == b.phase && std::equal(ours.from, ours.to, theirs.from, theirs.to, same);
}

bool overlap(Slice<Run> a, Slice<Run> b) {
  while (a.size() != 0 && b.size() != 0) {
    if (a.from->overlaps(*b.from)) return true;
    ++(a.from->last <= b.from->first ? a : b).from;
  }
  return false;
}

}  // namespace

Overlaps::Overlaps(const Instance& instance, Budget& budget) {
  // `begun` has the items whose hull contains the current instant.
  std::vector<Index> begun, fixed;
  for (Instant t = 0; t < instance.instants(); ++t) {
    const auto has_ended = [&](Index i) { return instance[i].hull.last <= t; };
    begun.erase(std::remove_if(begun.begin(), begun.end(), has_ended), begun.end());
    const size_t older = begun.size();
    for (Index i = instance.born_from(t); i < instance.born_from(t + 1); ++i) begun.push_back(i);

    const Run now{t, t + 1};
    for (const Index i : begun) {
      if (!instance[i].has_gaps() || overlap(instance.runs(instance[i]), {&now, &now + 1}))
        live_at_.add(i);
    }
    live_at_.end_list();
    budget.spend(4 * begun.size());

    for (Index i = instance.born_from(t); i < instance.born_from(t + 1); ++i) {
      const Item& item = instance[i];
      const auto consider = [&](Index other) {
        if (other == i || !overlap(instance.runs(item), instance.runs(instance[other]))) return;
        live_with_.add(other);
        if (instance[other].is_fixed()) fixed.push_back(other);
        if (are_peers(instance, item, instance[other])) peers_.add(other);
      };
      std::for_each(begun.begin(), begun.begin() + older, consider);
      for (Index j = instance.born_from(t); j < instance.born_from(item.hull.last); ++j)
        consider(j);
      std::sort(fixed.begin(), fixed.end(), [&](Index a, Index b) {
        return std::tie(instance[a].fixed, a) < std::tie(instance[b].fixed, b);
      });
      for (const Index other : fixed) fixed_with_.add(other);
      fixed.clear();
      for (Lists* lists : {&live_with_, &fixed_with_, &peers_}) lists->end_list();
      budget.spend(50 + 6 * live_with_[i].size());
    }
  }
}

}  // namespace allocator::core::planning
