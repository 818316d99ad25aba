#pragma once

#include <algorithm>
#include <vector>

#include "planning/budget.hpp"

namespace allocator::core::planning {

/// Shares work out among rival methods. One that has just succeeded gets more for a while.
class Rota {
 public:
  /// The method waits until the others have had `delay` each.
  void add(Work share, Work delay = 0) { accounts_.push_back({share, delay}); }

  size_t next() const {
    return std::min_element(accounts_.begin(), accounts_.end()) - accounts_.begin();
  }

  void charge(size_t method, Work cost, bool succeeded) {
    Account& account = accounts_[method];
    account.momentum = succeeded ? kMostMomentum : std::max<Work>(account.momentum - 1, 1);
    account.charged += cost / (account.share * account.momentum) + 1;
  }

 private:
  static constexpr Work kMostMomentum = 6;

  struct Account {
    Work share;
    Work charged;
    Work momentum = 1;
    bool operator<(const Account& other) const { return charged < other.charged; }
  };

  std::vector<Account> accounts_;
};

}  // namespace allocator::core::planning
