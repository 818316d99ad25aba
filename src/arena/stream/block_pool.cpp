#include "arena/stream/block_pool.hpp"

#include <algorithm>
#include <utility>

namespace allocator::core {

Result<PlacedRange> BlockPool::take(RangeRequest request) {
  request.pool = number_;
  const Zone zone = heap_.zone_for(request.size, request.effort);
  const Result<PlacedRange> placed =
      request.effort == Effort::exact ? take_tightly(request, zone) : heap_.take(request, zone);
  if (placed) ++taken_;
  return placed;
}

/// At the limit, a hole among blocks of other sizes is better than a new region.
Result<PlacedRange> BlockPool::take_tightly(const RangeRequest& request, Zone zone) {
  RangeRequest elsewhere = request;
  elsewhere.effort = Effort::reuse;
  const auto placed = heap_.take(elsewhere, zone == Zone::large ? Zone::medium : Zone::large);
  return placed ? placed : heap_.take(request, zone);
}

void BlockPool::give_back(Range* range, Tick last_use) noexcept {
  ALLOCATOR_ASSERT(range->region->pool == number_ && taken_ > 0);
  pending_.tick = std::max(pending_.tick, last_use);
  --taken_;
  heap_.give_back(range);
}

void BlockPool::assign(SharedTimeline stream) noexcept {
  pending_ = {std::move(stream), 0};
  was_trimmed_ = false;
}

}  // namespace allocator::core
