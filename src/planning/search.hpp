#pragma once

#include <optional>
#include <vector>

#include "planning/packing.hpp"
#include "planning/random.hpp"

namespace allocator::core::planning {

enum class Answer { found, impossible, unknown };

/// Exact search for a plan within a target. It fills the valley that has been giving most trouble,
/// solves parts that fall apart in time on their own, and restarts often with other priorities.
class Search {
 public:
  Search(const Instance& instance, const Overlaps& overlaps, Budget& budget, Random& random);

  /// Goes on from the last call, if that had the same target.
  Answer run(Bytes target, Work work);
  const Offsets& offsets() const { return packing_.offsets(); }

 private:
  struct Choice {
    Index item;
    bool forced;
  };

  Answer advance_at_root();
  void restart(Run part);
  Answer solve(Run part);
  Answer solve_connected(Run part);
  bool split(Run part);
  Choice choose(Run part);
  std::optional<Index> list_ready(Run part);
  Instant most_pressing(Run part) const;
  bool blame(bool succeeded);

  const Instance& instance_;
  const Overlaps& overlaps_;
  Budget& budget_;
  Random& random_;
  Packing packing_;
  Bytes target_ = kNowhere;

  /// Parts that are still to be solved, the next one last. The recursion stacks its own on top.
  std::vector<Run> parts_;
  std::vector<uint32_t> priorities_;
  /// How often each instant has been overfull lately.
  std::vector<uint64_t> weights_;
  uint64_t restarts_ = 0;
  int64_t nodes_left_ = 0;

  /// The 64-bit keys of some parts that have no completion, by their low bits.
  std::vector<uint64_t> failures_;
  uint64_t key_ = 0;

  // Scratch for choose()
  std::vector<Instant> stretch_end_;
  std::vector<int32_t> ready_change_;
  std::vector<Index> ready_;
};

}  // namespace allocator::core::planning
