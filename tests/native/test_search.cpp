// The exact search alone, with no heuristic to find its plans for it, against trying every offset.
#include <cmath>

#include "harness.hpp"
#include "planning/bounds.hpp"
#include "planning/search.hpp"

using namespace allocator::core::planning;

namespace {

enum Mix : unsigned { kAligned = 1, kFixed = 2, kGaps = 4, kSameAlignment = 8 };

/// Fills every instant to nearly the same load, since loose problems are all easy.
Instance make_tight(Random& random, unsigned mix, Budget& budget) {
  const unsigned times = 5 + random.below(5), load = 5 + random.below(4);
  std::vector<unsigned> used(times);
  std::vector<Item> items;
  std::vector<Period> periods;
  for (int tries = 0; tries < 200 && items.size() < (mix == 0 ? 16 : 9); ++tries) {
    const unsigned lower = random.below(times), size = 1 + random.below(load / 2 + 1);
    const unsigned upper = std::min(times, lower + 1 + random.below(tries < 12 ? 5 : 2));
    if (*std::max_element(&used[lower], used.data() + upper) + size > load) continue;
    Item item{size};
    item.runs_begin = static_cast<Index>(periods.size());
    if (mix & kGaps && upper - lower > 2 && random.below(2)) {
      periods.insert(periods.end(), {{lower, lower + 1}, {upper - 1, upper}});
    } else {
      periods.push_back({lower, upper});
    }
    item.runs_end = static_cast<Index>(periods.size());
    for (Index p = item.runs_begin; p < item.runs_end; ++p) {
      for (int64_t t = periods[p].lower; t < periods[p].upper; ++t) used[t] += size;
    }
    if (mix & kSameAlignment) item.alignment = 2;
    if (mix & kAligned && random.below(3) == 0)
      item.phase = random.below(item.alignment = 2 + random.below(3));
    if (mix & kFixed && items.size() < 2)
      item.fixed = item.aligned(5 * items.size() + random.below(2));
    if (mix & kFixed && items.size() == 1)
      item.fixed = item.aligned(std::max(item.fixed, items[0].fixed + items[0].size));
    items.push_back(item);
  }
  return Instance(items, periods, budget);
}

bool is_allowed(const Instance& instance, const Offsets& offsets, Index i, Bytes target) {
  const Item& item = instance[i];
  if (offsets[i] + item.size > target || offsets[i] % item.alignment != item.phase) return false;
  if (item.is_fixed() && offsets[i] != item.fixed) return false;
  for (Index j = 0; j < i; ++j) {
    if (offsets[i] >= offsets[j] + instance[j].size || offsets[j] >= offsets[i] + item.size)
      continue;
    for (const Run ours : instance.runs(item)) {
      for (const Run theirs : instance.runs(instance[j])) {
        if (ours.overlaps(theirs)) return false;
      }
    }
  }
  return true;
}

bool can_complete(const Instance& instance, Offsets& offsets, Index i, Bytes target) {
  if (i == instance.count()) return true;
  for (offsets[i] = 0; offsets[i] < target; ++offsets[i]) {
    if (is_allowed(instance, offsets, i, target) && can_complete(instance, offsets, i + 1, target))
      return true;
  }
  return false;
}

/// Returns how many of the problems need more than their bound.
unsigned compare_with_brute_force(unsigned mix, unsigned problems) {
  Budget budget(kEndless, INFINITY, [] { return false; });
  unsigned hard = 0;
  for (unsigned seed = 0; seed < problems; ++seed) {
    Random random(mix_bits(seed * 16 + mix));
    const Instance instance = make_tight(random, mix, budget);
    const Overlaps overlaps(instance, budget);
    Search search(instance, overlaps, budget, random);
    const Bytes bound = find_bounds(instance).least_size;
    Offsets scratch(instance.count());
    Bytes target = bound - 1;
    for (; !can_complete(instance, scratch, 0, target); ++target) {
      CHECK(search.run(target, kEndless) == Answer::impossible);
    }
    CHECK(target >= bound && target % instance.step() == 0);
    CHECK(search.run(target, kEndless) == Answer::found);
    for (Index i = 0; i < instance.count(); ++i)
      CHECK(is_allowed(instance, search.offsets(), i, target));
    hard += target > bound;
  }
  return hard;
}

}  // namespace

TEST(search_agrees_with_brute_force_on_plain_problems) {
  // Hard problems are too rare among these for a short run to meet one.
  CHECK(compare_with_brute_force(0, scaled(20'000)) > 0 || kIsSanitized);
}

TEST(search_agrees_with_brute_force_under_every_mix_of_constraints) {
  unsigned mixes_with_hard_problems = 0;
  for (unsigned mix = 1; mix < 16; ++mix) {
    mixes_with_hard_problems += compare_with_brute_force(mix, scaled(2000, 50)) > 0;
  }
  CHECK(mixes_with_hard_problems >= scaled(15));
}
