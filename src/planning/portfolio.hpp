#pragma once

#include "planning/instance.hpp"

namespace allocator::core::planning {

/// What is known so far. It stays true when the work is halted.
struct Best {
  /// Empty until there is a plan.
  Offsets offsets;
  /// No less than the height of that plan.
  Bytes size = kNowhere;
  Bytes lower_bound = 0;
};

/// Takes turns among all the methods until the plan is within `capacity`, or is proved optimal, or
/// the budget throws Halt. A capacity of zero asks for the optimum.
void run_portfolio(const Instance& instance, Bytes capacity, Budget& budget, Best& best);

}  // namespace allocator::core::planning
