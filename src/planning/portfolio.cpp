#include "planning/portfolio.hpp"

#include <algorithm>
#include <optional>

#include "planning/bounds.hpp"
#include "planning/repair.hpp"
#include "planning/scheduler.hpp"
#include "planning/search.hpp"
#include "planning/windows.hpp"

namespace allocator::core::planning {
namespace {

/// Greedy by size is skipped above this cost, even with no limit, since the other methods wait for
/// it.
constexpr Work kMostForGreedy = 10'000'000'000;

/// Builds a method on first use, because most instances are solved before most methods start.
template <typename T, typename... Arguments>
T& get_or_create(std::optional<T>& value, Arguments&... arguments) {
  return value ? *value : value.emplace(arguments...);
}

class Portfolio {
 public:
  Portfolio(const Instance& instance, Bytes capacity, Budget& budget, Best& best)
      : instance_(instance), capacity_(capacity), budget_(budget), best_(best) {}

  void run() {
    make_first_plans();
    if (is_done()) return;
    if (Overlaps::is_affordable(instance_)) padded_ = instance_.padded_plain();
    Scheduler scheduler = make_scheduler();
    constexpr void (Portfolio::* kTurns[])() = {
        &Portfolio::repeat_sweeps, &Portfolio::improve_windows, &Portfolio::search_at_bound,
        &Portfolio::search_above_bound};
    while (!is_done()) {
      const size_t method = scheduler.next();
      const Work start = budget_.spent(), length = turn_length();
      const Bytes size = best_.size, bound = best_.lower_bound;
      (this->*kTurns[method])();
      const bool is_favoured =
          kTurns[method] == &Portfolio::search_at_bound && favours_the_bound(start);
      const Work cost = std::max(budget_.spent() - start, length) / (is_favoured ? 12 : 1);
      scheduler.charge(method, cost, best_.size < size || best_.lower_bound > bound);
    }
  }

 private:
  Bytes goal() const { return std::max(capacity_, best_.lower_bound); }
  bool is_done() const { return best_.size <= goal(); }
  Work turn_length() const {
    return std::min<Work>(budget_.spent() / 16, 50'000'000) + 100 * instance_.count();
  }

  /// Adds the methods in the order of kTurns. Exact search is best for some hundreds of items, but
  /// one dive of it is quadratic. On a huge instance, one sweep costs as much as many windows.
  Scheduler make_scheduler() const {
    const Work count = instance_.count(), dive = count * count;
    const bool small = is_small();
    Scheduler scheduler;
    scheduler.add(small ? 1 : 4, is_huge_and_sparse() ? 500 * count : 0);
    scheduler.add(small ? 4 : 2);
    if (Overlaps::is_affordable(instance_)) {
      scheduler.add(small ? 4 : 2, dive);
      scheduler.add(small ? 3 : 1, 2 * dive);
    }
    return scheduler;
  }

  /// A short search at the lower bound solves most small, tight instances, so at first it gets most
  /// turns.
  bool favours_the_bound(Work spent) const {
    return is_small() && spent < 100'000'000 &&
           goal() - best_.lower_bound <= best_.lower_bound / 64;
  }

  bool is_small() const { return instance_.count() <= 1500; }
  bool is_huge() const { return instance_.count() >= 100'000; }
  bool is_huge_and_sparse() const {
    return is_huge() && std::min(instance_.pairs(), pairs_of_runs_) < 200 * Work{instance_.count()};
  }

  /// Runs the sweeps without repair, and greedy by size, which the result must be no worse than.
  void make_first_plans() {
    // A sweep makes little use of gaps, so greedy goes first where items have many.
    const Work runs_each = (instance_.run_count() + instance_.count() / 2) / instance_.count();
    const Work greedy_cost = 2 * std::min(instance_.pairs() * runs_each, pairs_of_runs_);
    const bool greedy_first =
        is_huge_and_sparse() || (runs_each > 1 && greedy_cost <= 1'000'000'000);
    greedy_first ? place_greedily() : sweep();
    budget_.enforce();
    for (unsigned i = !greedy_first; i < Repair::kPlainSweeps && !is_huge() && !is_done(); ++i)
      sweep();
    if (!greedy_first && !is_done() && greedy_cost <= std::min(budget_.limit(), kMostForGreedy))
      place_greedily();
  }

  void offer(Offsets offsets) {
    const Bytes size = offsets.empty() ? kNowhere : instance_.height_of(offsets);
    if (size >= best_.size) return;
    best_.offsets = std::move(offsets);
    best_.size = size;
  }

  void place_greedily() { offer(greedy_by_size(instance_, best_.size, budget_)); }

  void sweep() { offer(get_or_create(repair_, instance_, budget_, random_).next_plan(goal())); }

  void repeat_sweeps() {
    for (const Work end = budget_.spent() + turn_length(); budget_.spent() < end && !is_done();)
      sweep();
  }

  void improve_windows() {
    get_or_create(windows_, instance_, budget_, random_)
        .lower(best_.offsets, goal(), turn_length());
    best_.size = instance_.height_of(best_.offsets);
  }

  /// This runs even when there is a capacity: the tightest target prunes most, so it is often the
  /// quickest to reach.
  void search_at_bound() {
    if (padded_ && (tries_padded_ = !tries_padded_)) return search_padded();
    search(at_bound_, best_.lower_bound);
  }

  /// Searching with padded sizes wastes less than one alignment, and prunes as well as on a plain
  /// instance.
  void search_padded() {
    const Bytes load = find_bounds(*padded_).max_load;
    Search& search = get_or_create(of_padded_, *padded_,
                                   get_or_create(overlaps_, instance_, budget_), budget_, random_);
    if (best_.size > load && search.run(load, turn_length()) == Answer::found)
      offer(search.offsets());
  }

  void search_above_bound() {
    if (capacity_ > best_.lower_bound && (at_capacity_ = !at_capacity_)) {
      search(for_capacity_, capacity_);
      return;
    }
    // The stride doubles after a success and halves after a failure. In the end only the least step
    // is left, whose failure proves the plan optimal.
    constexpr unsigned kMostHalvings = 6, kLeastStep = 63;
    const Bytes stride = std::max<Bytes>((best_.size - goal()) >> halvings_, 1);
    const Answer answer = search(below_best_, best_.size - stride);
    if (answer == Answer::found) halvings_ = std::clamp(halvings_, 1u, kMostHalvings - 1) - 1;
    if (answer == Answer::unknown)
      halvings_ = halvings_ < kMostHalvings ? halvings_ + 1 : kLeastStep;
  }

  Answer search(std::optional<Search>& slot, Bytes target) {
    const Bytes step = instance_.step();
    target = target / step * step;
    Search& search = get_or_create(slot, instance_, get_or_create(overlaps_, instance_, budget_),
                                   budget_, random_);
    const Answer answer = search.run(target, turn_length());
    if (answer == Answer::found) offer(search.offsets());
    if (answer == Answer::impossible)
      best_.lower_bound = std::max(best_.lower_bound, target + step);
    return answer;
  }

  const Instance& instance_;
  const Bytes capacity_;
  Budget& budget_;
  Best& best_;
  const Work pairs_of_runs_ = instance_.pairs_of_runs();
  Random random_;
  std::optional<Repair> repair_;
  std::optional<Windows> windows_;
  std::optional<Overlaps> overlaps_;
  std::optional<Instance> padded_;
  bool tries_padded_ = false;
  std::optional<Search> of_padded_, at_bound_, for_capacity_, below_best_;
  bool at_capacity_ = false;
  /// A target is below the best size by the distance to the goal, halved this many times.
  unsigned halvings_ = 1;
};

}  // namespace

void run_portfolio(const Instance& instance, Bytes capacity, Budget& budget, Best& best) {
  Portfolio(instance, capacity, budget, best).run();
}

}  // namespace allocator::core::planning
