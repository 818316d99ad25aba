#pragma once

#include "planning/instance.hpp"

namespace allocator::core::planning {

/// The best plan and bound so far. They stay valid when Halt is thrown.
struct Best {
  /// The offsets are empty until there is a plan.
  Offsets offsets;
  /// The size is no less than the height of that plan.
  Bytes size = kNowhere;
  Bytes lower_bound = 0;
};

/// Takes turns among all the methods until the plan is within `capacity`, or is proved optimal, or
/// the budget throws Halt. A capacity of zero asks for the optimum.
void run_portfolio(const Instance& instance, Bytes capacity, Budget& budget, Best& best);

}  // namespace allocator::core::planning
