#include "arena/stream/stream_allocator.hpp"

#include <unistd.h>

#include <algorithm>
#include <utility>

namespace allocator::core {
namespace {

constexpr size_t kMostPools = 64;

/// An arena may grow this far beyond twice its peak before it looks for memory to release.
constexpr size_t kGrowthAllowance = 64 * MiB;

/// Adds one to a count for the length of a scope.
class ScopedCount {
 public:
  explicit ScopedCount(int& count) noexcept : count_(count) { ++count; }
  ~ScopedCount() { --count_; }

 private:
  int& count_;
};

}  // namespace

StreamAllocator::StreamAllocator(ArenaState& state)
    : state_(state),
      capabilities_(state.backend.capabilities()),
      memory_bytes_(state.backend.memory_bytes()),
      timelines_(state.backend, state.lock) {
  pools_.emplace_back(state.heap, 0);
}

// ---- Blocks and their uses ----

Result<Allocation> StreamAllocator::allocate(const Request& request) {
  ALLOCATOR_ASSERT(state_.lock.is_held());
  if (request.stream == ALLOCATOR_STREAM_OWN) reject("a new block has no stream of its own yet");
  std::list<Block> node{
      {request.size, request.client, {timelines_.of(request.stream, request.client)}}};
  Block& block = node.front();
  // A framework that names no stream orders its own work. Another caller may not.
  if (request.stream == ALLOCATOR_STREAM_UNKNOWN && request.client == Client::direct)
    add_use(block, block.own.timeline, kUntilFreed);
  if (memory_bytes_ != 0 && request.size > memory_bytes_) return Refusal::system;

  // Since every size is a multiple of the device's alignment, so is every address.
  const size_t size = align_up(request.size, capabilities_.alignment);
  const size_t alignment =
      request.alignment > capabilities_.alignment ? request.alignment : Ranges::kGrain;
  const Result<PooledRange> room = find_room(block.own.timeline, {size, alignment});
  if (!room) return room.refusal();
  block.pool = room->pool;
  block.range = room->range;
  try {
    index_.emplace(block.range->address, node.begin());
  } catch (...) {
    block.pool->give_back(block.range, 0);
    throw;
  }
  live_.splice(live_.end(), node);
  peak_bytes_ = std::max(peak_bytes_, live_bytes_ += block.range->size);
  return Allocation{block.range->address};
}

std::optional<LiveBlock> StreamAllocator::free(uintptr_t address, Stream stream) noexcept {
  ALLOCATOR_ASSERT(state_.lock.is_held());
  const auto entry = index_.extract(address);
  if (entry.empty()) return std::nullopt;
  Block& block = *entry.mapped();
  const LiveBlock freed{block.size, block.client};
  const Tick now = timelines_.now();
  live_bytes_ -= block.range->size;
  ++frees_;
  if (stream != ALLOCATOR_STREAM_OWN && capabilities_.asynchronous) {
    try {
      const SharedTimeline timeline = timelines_.of(stream, block.client);
      if (timeline != block.own.timeline) add_use(block, timeline, now);
      // This may be the last time that we have the stream's handle.
      if (stream != ALLOCATOR_STREAM_UNKNOWN && timeline->id != kDefaultStreamId)
        timelines_.record_event(*timeline, stream);
    } catch (const std::exception&) {
      block.own.timeline = timelines_.whole_device();
    }
  }
  for (Use& use : block.uses) use.tick = std::min(use.tick, now);
  block.own.tick = now;

  // The block is withheld here, until collect() or drain_device() finds that its work has passed.
  if (capabilities_.asynchronous && (!may_reuse_in_order(block) || has_known_pending_use(block))) {
    withheld_.splice(withheld_.end(), live_, entry.mapped());
  } else {
    block.pool->give_back(block.range, now);
    live_.erase(entry.mapped());
  }
  return freed;
}

std::optional<LiveBlock> StreamAllocator::find(uintptr_t address) noexcept {
  const auto found = index_.find(address);
  if (found == index_.end()) return std::nullopt;
  return LiveBlock{found->second->size, found->second->client};
}

std::optional<uintptr_t> StreamAllocator::resize(uintptr_t address, const Request& request) {
  if (request.stream == ALLOCATOR_STREAM_OWN) reject("a reallocation needs a stream");
  // If the block is copied, the host does that for pinned memory and for an unknown stream.
  const bool host_waits = capabilities_.host_access || request.stream == ALLOCATOR_STREAM_UNKNOWN;
  order_after(address, ALLOCATOR_STREAM_OWN, host_waits ? ALLOCATOR_STREAM_HOST : request.stream);
  Block& block = live_block(address);
  const size_t room = block.range->size;
  if (request.size > room || request.size <= room / 2 || address % request.alignment != 0)
    return std::nullopt;
  record_stream(address, request.stream);
  block.size = request.size;
  return address;
}

void StreamAllocator::record_stream(uintptr_t address, Stream stream) {
  Block& block = live_block(address);
  SharedTimeline timeline = timelines_.of(stream, Client::direct);
  if (timeline != block.own.timeline) add_use(block, std::move(timeline), kUntilFreed);
}

void StreamAllocator::record_work(uintptr_t address, Stream stream) {
  Block& block = live_block(address);
  const SharedTimeline timeline = timelines_.of(stream, Client::direct);
  if (timeline == block.own.timeline && !capabilities_.host_access) return;
  add_use(block, timeline, timelines_.now());
  if (stream != ALLOCATOR_STREAM_UNKNOWN) timelines_.record_event(*timeline, stream);
}

void StreamAllocator::order_after(uintptr_t address, Stream own, Stream stream) {
  Block& block = live_block(address);
  const SharedTimeline waiter =
      stream != ALLOCATOR_STREAM_HOST ? timelines_.of(stream, Client::direct) : nullptr;
  std::vector<Use> uses;
  for (const Use& use : block.uses) {
    if (use.tick != kUntilFreed && use.timeline != waiter) uses.push_back(use);
  }
  if (own != ALLOCATOR_STREAM_NONE && block.own.timeline != waiter) {
    uses.push_back({block.own.timeline, timelines_.now()});
    // In another thread, the handle of a per-thread stream is another stream's.
    if (own != ALLOCATOR_STREAM_OWN && timelines_.of(own, block.client) == block.own.timeline)
      timelines_.record_event(*block.own.timeline, own);
  }
  wait_for(std::move(uses), stream);
}

StreamAllocator::Block& StreamAllocator::live_block(uintptr_t address) {
  const auto found = index_.find(address);
  if (found == index_.end()) reject_address(address);
  return *found->second;
}

void StreamAllocator::add_use(Block& block, SharedTimeline timeline, Tick tick) {
  for (Use& use : block.uses) {
    if (use.timeline != timeline || (use.tick == kUntilFreed) != (tick == kUntilFreed)) continue;
    use.tick = tick;
    return;
  }
  const auto has_ended = [&](const Use& use) { return timelines_.is_known_passed(use); };
  block.uses.erase(std::remove_if(block.uses.begin(), block.uses.end(), has_ended),
                   block.uses.end());
  block.uses.push_back({std::move(timeline), tick});
}

/// The uses are a copy, because their block may be freed while the lock is released.
void StreamAllocator::wait_for(std::vector<Use> uses, Stream stream) {
  for (const Use& use : uses) timelines_.wait_for(use, stream);
}

// ---- Finding room ----

/// Tries with more and more effort. A stream's pool is looked up again after each wait, during
/// which another thread may have reassigned it.
Result<StreamAllocator::PooledRange> StreamAllocator::find_room(const SharedTimeline& stream,
                                                                const RangeRequest& request) {
  sleep_while(starving_threads_);
  BlockPool& pool = pool_for(stream);
  Result<PooledRange> room = attempt(pool, request, Effort::reuse);
  if (room || (collect() && (room = attempt(pool, request, Effort::reuse)))) return room;
  bound_growth(stream, request.size);
  sleep_while(unreserving_threads_);
  room = attempt(pool_for(stream), request, Effort::grow);
  // Pinned memory is mostly waiting for single copies, and the oldest may be enough.
  for (size_t left = capabilities_.host_access ? withheld_.size() : 0;
       !room && left > 0 && !withheld_.empty(); --left) {
    std::vector<Use> uses = withheld_.front().uses;
    uses.push_back(withheld_.front().own);
    wait_for(std::move(uses), ALLOCATOR_STREAM_HOST);
    collect();
    room = attempt(pool_for(stream), request, Effort::reuse);
  }
  if (room) return room;
  // While this thread waits, others may take the idle memory and free it again. If they have, their
  // new requests are held back for the next round, so that this one is refused only by live blocks.
  uint64_t frees_before = frees_;
  if ((room = find_room_on_idle_device(stream, request))) return room;
  const ScopedCount starving(starving_threads_);
  while (!room && std::exchange(frees_before, frees_) != frees_)
    room = find_room_on_idle_device(stream, request);
  return room;
}

/// With no work pending on free memory, pages may move, and any pool may serve any stream.
Result<StreamAllocator::PooledRange> StreamAllocator::find_room_on_idle_device(
    const SharedTimeline& stream, RangeRequest request) {
  Result<PooledRange> room = Refusal::system;
  const ScopedCount draining(draining_threads_);
  drain_device();
  request.is_device_idle = true;
  sleep_while(unreserving_threads_);
  if ((room = attempt(pool_for(stream), request, Effort::grow))) return room;
  release_drained();
  sleep_while(unreserving_threads_);
  BlockPool& own = pool_for(stream);
  if ((room = attempt(own, request, Effort::grow))) return room;
  if ((room = attempt(own, request, Effort::exact))) return room;
  for (BlockPool& other : pools_) {
    if (&other != &own && (room = attempt(other, request, Effort::exact))) return room;
  }
  release_drained();
  return room;
}

Result<StreamAllocator::PooledRange> StreamAllocator::attempt(BlockPool& pool, RangeRequest request,
                                                              Effort effort) {
  request.effort = effort;
  const Result<PlacedRange> placed = pool.take(request);
  if (!placed) return placed.refusal();
  return PooledRange{&pool, placed->range};
}

BlockPool& StreamAllocator::pool_for(const SharedTimeline& stream) {
  if (capabilities_.host_access || !capabilities_.asynchronous) return pools_.front();
  for (BlockPool& pool : pools_) {
    if (pool.stream() == stream) return pool;
  }
  collect();
  auto chosen = std::find_if(pools_.begin(), pools_.end(), [&](const BlockPool& pool) {
    return pool.is_empty() && timelines_.has_passed(pool.pending());
  });
  if (chosen == pools_.end() && pools_.size() < kMostPools) {
    chosen = pools_.emplace(chosen, state_.heap, state_.heap.add_pool());
  } else if (chosen == pools_.end()) {
    const ScopedCount draining(draining_threads_);
    drain_device();
    chosen = std::next(pools_.begin(), next_reassigned_++ % kMostPools);
  }
  ALLOCATOR_ASSERT(timelines_.is_known_passed(chosen->pending()));
  chosen->assign(stream);
  return *chosen;
}

/// Memory that no request can reach piles up: in the pools of streams that have gone, in regions
/// that have become too small, and behind work whose end nobody reports. Releasing it means waiting
/// for the device, so that is put off until the arena would grow to twice what it has ever needed.
void StreamAllocator::bound_growth(const SharedTimeline& stream, size_t size) {
  const Pages& pages = state_.heap.pages();
  const size_t needed = std::max(peak_bytes_, live_bytes_ + size);
  const size_t grown = pages.reserved_bytes() + size;
  if (grown <= std::max(2 * needed, accepted_bytes_) + kGrowthAllowance) return;
  const BlockPool& own = pool_for(stream);
  // This stream needs memory again that we took from its pool, so the program is in a loop.
  // Releasing again would cost a wait in every step.
  if (own.was_trimmed()) {
    accepted_bytes_ = grown;
    return;
  }
  const ScopedCount draining(draining_threads_);
  drain_device();
  release_drained();
  accepted_bytes_ = std::max(accepted_bytes_, pages.reserved_bytes());
  for (BlockPool& pool : pools_) {
    if (&pool != &own) pool.mark_trimmed();
  }
}

// ---- Withheld blocks and idle memory ----

/// Whether the work on a block's own stream need not have passed before the block is reused: what
/// takes it next from that stream's pool comes later on the same stream.
bool StreamAllocator::may_reuse_in_order(const Block& block) const noexcept {
  return block.own.timeline == block.pool->stream() && draining_threads_ == 0;
}

bool StreamAllocator::has_known_pending_use(const Block& block) const noexcept {
  return std::any_of(block.uses.begin(), block.uses.end(),
                     [&](const Use& use) { return !timelines_.is_known_passed(use); });
}

/// Takes back the withheld blocks whose uses have passed, and returns whether there were any.
bool StreamAllocator::collect() {
  timelines_.start_round();
  const size_t before = withheld_.size();
  for (auto block = withheld_.begin(); block != withheld_.end();) {
    const bool in_order = may_reuse_in_order(*block);
    bool is_free = in_order || timelines_.has_passed(block->own);
    for (const Use& use : block->uses) is_free = timelines_.has_passed(use) && is_free;
    if (is_free) block->pool->give_back(block->range, in_order ? block->own.tick : 0);
    block = is_free ? withheld_.erase(block) : std::next(block);
  }
  return withheld_.size() != before;
}

/// Waits until no work is pending on any memory that has been freed so far. That stays true of the
/// pools for as long as the caller counts in `draining_threads_`.
void StreamAllocator::drain_device() {
  ALLOCATOR_ASSERT(draining_threads_ > 0);
  if (!withheld_.empty() || !is_drained()) timelines_.synchronize();
  withheld_.remove_if([&](const Block& block) {
    const bool is_free = timelines_.is_known_passed(block.own) && !has_known_pending_use(block);
    if (is_free) block.pool->give_back(block.range, 0);
    return is_free;
  });
  ALLOCATOR_ASSERT_EXPENSIVE(is_drained());
}

bool StreamAllocator::is_drained() const noexcept {
  return std::all_of(pools_.begin(), pools_.end(), [&](const BlockPool& pool) {
    return timelines_.is_known_passed(pool.pending());
  });
}

void StreamAllocator::release_drained() noexcept {
  ALLOCATOR_ASSERT(draining_threads_ > 0);
  ALLOCATOR_ASSERT_EXPENSIVE(is_drained());
  if (capabilities_.placement != Placement::whole_regions) return state_.heap.release_idle(false);
  for (size_t left = state_.heap.pages().regions().size(); left > 0; --left) {
    const Interval region = state_.heap.detach_empty_region();
    if (region.empty()) return;
    // cuMemFree and hipFree wait for all of the device's work, even work on other memory.
    const ScopedCount unreserving(unreserving_threads_);
    const Unlocked waiting(state_.lock);
    state_.backend.unreserve(region);
  }
}

void StreamAllocator::release_idle() noexcept {
  const ScopedCount draining(draining_threads_);
  for (int tries = 0; tries < 2; ++tries) {
    try {
      drain_device();
      return release_drained();
    } catch (const std::exception&) {  // Work may still be running on the idle memory.
    }
  }
}

void StreamAllocator::release_down_to(size_t bytes) noexcept {
  const ScopedCount starving(starving_threads_);
  // A wait that fails releases nothing, so the rounds are counted.
  for (size_t rounds = live_.size() + 2; rounds > 0; --rounds) {
    release_idle();
    if (state_.heap.pages().reserved_bytes() <= bytes || withheld_.empty()) return;
  }
}

/// Sleeps, without the lock, until a count of threads is zero.
void StreamAllocator::sleep_while(const int& threads) noexcept {
  while (threads != 0) {
    const Unlocked sleeping(state_.lock);
    usleep(50);
  }
}

void StreamAllocator::set_idle_delay(double seconds) {
  if (std::isfinite(seconds))
    reject("this arena gives idle memory back only when it is trimmed or runs out");
}

void StreamAllocator::after_fork(bool in_child) noexcept {
  if (in_child) draining_threads_ = starving_threads_ = unreserving_threads_ = 0;
}

}  // namespace allocator::core
