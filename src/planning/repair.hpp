#pragma once

#include <array>
#include <vector>

#include "planning/random.hpp"
#include "planning/skyline.hpp"

namespace allocator::core::planning {

/// Sweeps again and again, each time favouring the items that made the last plan too high. Every
/// few sweeps it starts afresh, with another style of priorities and another temper.
class Repair {
 public:
  /// The first sweeps each try a style with no repair.
  static constexpr unsigned kPlainSweeps = 4;

  Repair(const Instance& instance, Budget& budget, Random& random)
      : instance_(instance), budget_(budget), random_(random), skyline_(instance, budget) {}

  Offsets next_plan(Bytes target);

 private:
  static constexpr unsigned kStyles = 8;

  /// What is added to a priority, at most.
  struct Temper {
    uint32_t crowded_always, crowded_at_random, overflowing;
  };

  void start_afresh();
  void set_priorities(unsigned style);
  void favour_culprits(const Offsets& offsets, Bytes target, Bytes excess);

  const Instance& instance_;
  Budget& budget_;
  Random& random_;
  Skyline skyline_;
  std::vector<Bytes> loads_;
  std::vector<uint32_t> priorities_;
  /// Zero for a style that has not been tried, which so looks the most promising.
  std::array<Bytes, kStyles> best_of_style_{};
  unsigned style_ = 0;
  unsigned sweeps_ = 0;
  unsigned sweeps_left_ = 0;
  Temper temper_{};
};

}  // namespace allocator::core::planning
