#include "planning/reduce.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "planning/random.hpp"

namespace allocator::core::planning {
namespace {

using std::to_string;
__extension__ using Wide = __int128;

/// Returns the x for which a * x is 1, modulo `modulus`. `a` and `modulus` are coprime.
Wide inverse(Wide a, Wide modulus) {
  return a <= 1 ? 1 : (1 + modulus * (a - inverse(modulus % a, a))) / a;
}

/// Requires the offset to be `phase` modulo `alignment`. Returns false if that contradicts the
/// item's own alignment.
bool add_alignment(Item& item, Bytes alignment, Bytes phase) {
  if (alignment == 1) return true;
  const Bytes common = std::gcd(item.alignment, alignment);
  const Bytes factor = alignment / common;
  const Wide shortfall = (phase + alignment - item.phase % alignment) % alignment;
  if (shortfall % common != 0 || Wide{item.alignment} * factor > INT64_MAX) return false;
  const Wide steps =
      shortfall / common * inverse(item.alignment / common % factor, factor) % factor;
  item.phase += static_cast<Bytes>(steps) * item.alignment;
  item.alignment *= factor;
  return true;
}

class Reducer {
 public:
  Reducer(const Problem& problem, PartialGaps partial_gaps)
      : problem_(problem), partial_gaps_(partial_gaps) {
    result_.fixed.assign(problem.count(), ALLOCATOR_NONE);
    result_.items.reserve(problem.count());
    result_.periods.reserve(problem.count());
  }

  /// `group` is a root and its aliases, in order of birth.
  void add(Slice<Index> group) {
    const auto root = static_cast<Index>(problem_.root(*group.from));
    Item item{static_cast<Bytes>(problem_.size(root))};
    item.source = root;
    for (const Index member : group) constrain(item, member);
    if (item.is_fixed()) check_fixed(item, group);
    check_total(item);
    if (item.size != 0) add_periods(item, group);
    if (item.runs_end != item.runs_begin) return result_.items.push_back(item);
    item.fixed = item.is_fixed() ? item.fixed : item.phase;
    result_.conflict_free.push_back(item);
  }

  Reduction finish() { return std::move(result_); }

 private:
  Slice<allocator_gap> gaps_of(Index buffer) const {
    const auto& all = problem_.gaps();
    const auto [from, to] = std::equal_range(
        all.data(), all.data() + all.size(), allocator_gap{buffer, 0, 0, 0, 0},
        [](const allocator_gap& a, const allocator_gap& b) { return a.buffer < b.buffer; });
    return {from, to};
  }

  void constrain(Item& item, Index member) {
    const Bytes alignment = problem_.alignment(member), within = problem_.offset_in_root(member);
    const int64_t fixed = problem_.fixed(member);
    if (alignment != 1 &&
        !add_alignment(item, alignment, (alignment - within % alignment) % alignment)) {
      reject_buffer(member, "it cannot be aligned to " + to_string(alignment) + " at " +
                                to_string(within) + " bytes into " + name_of(item.source) +
                                ", given the other alignments there");
    }
    if (fixed != ALLOCATOR_NONE) {
      if (static_cast<Bytes>(fixed) < within ||
          (item.is_fixed() && item.fixed + within != static_cast<Bytes>(fixed))) {
        reject_buffer(member,
                      "it cannot be fixed at " + to_string(fixed) + ", since it lies " +
                          to_string(within) + " bytes into " + name_of(item.source) +
                          (item.is_fixed() ? ", which must be at " + to_string(item.fixed) : ""));
      }
      result_.fixed[item.source] = static_cast<int64_t>(item.fixed = fixed - within);
    }

    uint64_t hash = 0;
    const auto mix = [&hash](std::initializer_list<int64_t> values) {
      for (const int64_t value : values) hash = mix_bits(hash + 0x9e3779b97f4a7c15 + value);
    };
    mix({problem_.lower(member), problem_.upper(member), problem_.size(member),
         problem_.alignment(member), fixed, problem_.offset_in_root(member),
         member == item.source});
    for (const allocator_gap& gap : gaps_of(member))
      mix({gap.lower, gap.upper, gap.kept_from, gap.kept_to});
    item.fingerprint += hash;
  }

  void check_fixed(const Item& item, Slice<Index> group) const {
    for (const Index member : group) {
      const Bytes offset = item.fixed + problem_.offset_in_root(member);
      if (offset % problem_.alignment(member) == 0) continue;
      reject_buffer(member, "its fixed offset " + to_string(offset) + " is not aligned to " +
                                to_string(problem_.alignment(member)));
    }
  }

  /// The alignments in an alias group multiply, so the sum that Problem checked may be too low.
  void check_total(const Item& item) {
    total_ += item.size + item.alignment - 1;
    highest_fixed_ = std::max(highest_fixed_, item.is_fixed() ? item.fixed : 0);
    if (total_ + highest_fixed_ > INT64_MAX) {
      reject_buffer(item.source, "with it the sum of sizes and alignments reaches 2^63");
    }
  }

  void add_periods(Item& item, Slice<Index> group) {
    needed_.clear();
    int64_t reached = problem_.lower(*group.from);
    for (const Index member : group) {
      // The root stays held between the end of one member and the birth of the next.
      int64_t from = std::min(reached, problem_.lower(member));
      for (const allocator_gap& gap : gaps_of(member)) {
        const bool partial = gap.kept_from != gap.kept_to;
        if (partial && (partial_gaps_ == PartialGaps::keep_all || member != item.source)) continue;
        if (partial && group.size() == 1) add_kept_part(gap);
        needed_.push_back({from, gap.lower});
        from = gap.upper;
      }
      needed_.push_back({from, problem_.upper(member)});
      reached = std::max(reached, problem_.upper(member));
    }
    std::sort(needed_.begin(), needed_.end(), [](Period a, Period b) { return a.lower < b.lower; });

    std::vector<Period>& periods = result_.periods;
    item.runs_begin = static_cast<Index>(periods.size());
    for (const Period period : needed_) {
      if (period.lower == period.upper) continue;
      if (periods.size() == item.runs_begin || periods.back().upper < period.lower)
        periods.push_back(period);
      periods.back().upper = std::max(periods.back().upper, period.upper);
    }
    item.runs_end = static_cast<Index>(periods.size());
  }

  void add_kept_part(const allocator_gap& gap) {
    Item part{static_cast<Bytes>(gap.kept_to - gap.kept_from)};
    part.runs_begin = static_cast<Index>(result_.periods.size());
    part.runs_end = part.runs_begin + 1;
    result_.periods.push_back({gap.lower, gap.upper});
    result_.items.push_back(part);
  }

  const Problem& problem_;
  const PartialGaps partial_gaps_;
  Reduction result_;
  std::vector<Period> needed_;
  Wide total_ = 0;
  Bytes highest_fixed_ = 0;
};

}  // namespace

Reduction reduce(const Problem& problem, PartialGaps partial_gaps) {
  std::vector<Index> order(problem.count());
  std::iota(order.begin(), order.end(), 0);
  const auto precedes = [&](Index a, Index b) {
    return std::tuple(problem.root(a), problem.lower(a), a) <
           std::tuple(problem.root(b), problem.lower(b), b);
  };
  if (!std::is_sorted(order.begin(), order.end(), precedes))
    std::sort(order.begin(), order.end(), precedes);

  Reducer reducer(problem, partial_gaps);
  const Index* const end = order.data() + order.size();
  for (const Index *from = order.data(), *to = from; from != end; from = to) {
    while (to != end && problem.root(*to) == problem.root(*from)) ++to;
    reducer.add({from, to});
  }
  return reducer.finish();
}

}  // namespace allocator::core::planning
