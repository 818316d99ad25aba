#include "arena/ordered_blocks.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace allocator::core {
namespace {

constexpr size_t kMostPools = 64;

}  // namespace

OrderedBlocks::OrderedBlocks(Backend& backend, Heap& heap)
    : backend_(backend),
      heap_(heap),
      capabilities_(backend.capabilities()),
      memory_bytes_(backend.memory_bytes()),
      streams_(backend) {}

uintptr_t OrderedBlocks::take(Request& request, Client client) {
  std::list<Block> node{
      {nullptr, request.size, client, {streams_.sight(request.stream, client)}, {}}};
  Block& block = node.front();
  const bool unknown = request.stream == ALLOCATOR_STREAM_UNKNOWN;
  if (!unknown && backend_.is_capturing(request.stream)) {
    reject(
        "the stream is capturing a graph, which would keep using the block after its free; "
        "allocate before the capture");
  }
  // A framework that names no stream orders its own work. Another caller may not.
  if (unknown && client == Client::direct) add_use(block, block.own.lane, kUntilFreed);

  // Since every size is a multiple of the device's alignment, so is every address.
  Request placed = request;
  placed.size = align_up(request.size, capabilities_.alignment);
  if (request.alignment <= capabilities_.alignment) placed.alignment = Ranges::kGrain;
  placed.refusal = Refusal::system;
  if (memory_bytes_ == 0 || request.size <= memory_bytes_) {
    placed.pool = pool_of(block.own.lane);
    block.range = find_room(placed);
  }
  request.refusal = placed.refusal;
  if (block.range == nullptr) return 0;

  ++pools_[block.range->region->pool].blocks;
  try {
    index_.emplace(block.range->address, node.begin());
  } catch (...) {
    end(block);
    throw;
  }
  live_.splice(live_.end(), node);
  return block.range->address;
}

void OrderedBlocks::give_back(Block& block, Stream stream) noexcept {
  const Tick now = streams_.now();
  if (stream != ALLOCATOR_STREAM_OWN && capabilities_.asynchronous) {
    try {
      const LanePointer lane = streams_.sight(stream, block.client);
      if (lane != block.own.lane) add_use(block, lane, now);
      // The last chance, perhaps, to tell when this stream has got here.
      const bool markable = stream != ALLOCATOR_STREAM_UNKNOWN && lane->id != kDefaultStreamId;
      if (markable && !backend_.is_capturing(stream)) streams_.mark(*lane, stream);
    } catch (const std::exception&) {
      block.own.lane = streams_.whole_device();
    }
  }
  for (Use& use : block.uses) use.tick = std::min(use.tick, now);
  block.own.tick = now;

  const auto node = index_.extract(block.range->address).mapped();
  Use& last_free = pools_[block.range->region->pool].last_free;
  const auto is_pending = [&](const Use& use) { return !streams_.is_known_passed(use); };
  const bool at_home = block.own.lane == last_free.lane;
  if (capabilities_.asynchronous &&
      (!at_home || std::any_of(block.uses.begin(), block.uses.end(), is_pending))) {
    return withheld_.splice(withheld_.end(), live_, node);
  }
  last_free.tick = now;
  end(block);
  live_.erase(node);
}

OrderedBlocks::Block* OrderedBlocks::find(uintptr_t address) noexcept {
  const auto found = index_.find(address);
  return found != index_.end() ? &*found->second : nullptr;
}

void OrderedBlocks::record_stream(Block& block, Stream stream) {
  LanePointer lane = streams_.sight(stream, Client::direct);
  if (lane != block.own.lane) add_use(block, std::move(lane), kUntilFreed);
}

void OrderedBlocks::record_work(Block& block, Stream stream) {
  const LanePointer lane = streams_.sight(stream, Client::direct);
  if (lane == block.own.lane && !capabilities_.host_access) return;
  add_use(block, lane, streams_.now());
  if (stream != ALLOCATOR_STREAM_UNKNOWN) streams_.mark(*lane, stream);
}

void OrderedBlocks::order_after(Block& block, Stream own, Stream stream) {
  const LanePointer waiter = stream != kHost ? streams_.sight(stream, Client::direct) : nullptr;
  if (waiter != nullptr && backend_.is_capturing(stream)) {
    reject("the stream is capturing a graph, which cannot wait for work outside it");
  }
  for (const Use& use : block.uses) {
    if (use.tick != kUntilFreed && use.lane != waiter) streams_.wait_for(use, stream);
  }
  if (own == ALLOCATOR_STREAM_UNKNOWN || block.own.lane == waiter) return;
  const Use so_far{block.own.lane, streams_.now()};
  // In another thread, the handle of a per-thread stream is another stream's.
  if (own != ALLOCATOR_STREAM_OWN && streams_.sight(own, block.client) == block.own.lane)
    streams_.mark(*block.own.lane, own);
  streams_.wait_for(so_far, stream);
}

void OrderedBlocks::release_idle() noexcept {
  for (int tries = 0; tries < 2; ++tries) {
    try {
      settle();
      return heap_.release_idle(false);
    } catch (const std::exception&) {  // work may still be running on that memory
    }
  }
}

size_t OrderedBlocks::pool_of(const LanePointer& lane) {
  if (capabilities_.host_access || !capabilities_.asynchronous) return 0;
  for (size_t i = 0; i < pools_.size(); ++i) {
    if (pools_[i].last_free.lane == lane) return i;
  }
  collect();
  size_t chosen = 0;
  while (chosen < pools_.size() &&
         !(pools_[chosen].blocks == 0 && streams_.has_passed(pools_[chosen].last_free)))
    ++chosen;
  if (chosen == kMostPools) {
    settle();
    chosen = next_reassigned_++ % kMostPools;
  } else if (chosen == pools_.size()) {
    heap_.add_pool();
    pools_.emplace_back();
  }
  pools_[chosen].last_free = {lane, 0};
  return chosen;
}

/// Tries with more and more effort. A failure leaves nothing idle in the arena.
Range* OrderedBlocks::find_room(Request& request) {
  Range* range = attempt(request, Effort::reuse);
  if (range == nullptr && collect()) range = attempt(request, Effort::reuse);
  if (range == nullptr) range = attempt(request, Effort::grow);
  // Pinned memory is mostly waiting for single copies, and the oldest may be enough.
  while (range == nullptr && capabilities_.host_access && !withheld_.empty()) {
    for (const Use& use : withheld_.front().uses) streams_.wait_for(use, kHost);
    streams_.wait_for(withheld_.front().own, kHost);
    collect();
    range = attempt(request, Effort::reuse);
  }
  if (range != nullptr) return range;

  settle();
  request.is_device_idle = true;
  if ((range = attempt(request, Effort::grow))) return range;
  heap_.release_idle(false);
  if ((range = attempt(request, Effort::grow))) return range;
  for (size_t tried = 0; tried < pools_.size(); ++tried) {
    if ((range = attempt(request, Effort::squeeze))) return range;
    request.pool = (request.pool + 1) % pools_.size();
  }
  heap_.release_idle(false);
  return nullptr;
}

Range* OrderedBlocks::attempt(Request& request, Effort effort) {
  request.effort = effort;
  const Zone zone = heap_.zone_for(request.size, effort);
  if (effort != Effort::squeeze) return heap_.take(request, zone);
  Request elsewhere = request;
  elsewhere.effort = Effort::reuse;
  Range* range = heap_.take(elsewhere, zone == Zone::large ? Zone::medium : Zone::large);
  return range != nullptr ? range : heap_.take(request, zone);
}

void OrderedBlocks::add_use(Block& block, LanePointer lane, Tick tick) {
  for (Use& use : block.uses) {
    if (use.lane != lane || (use.tick == kUntilFreed) != (tick == kUntilFreed)) continue;
    use.tick = tick;
    return;
  }
  const auto has_ended = [&](const Use& use) { return streams_.is_known_passed(use); };
  block.uses.erase(std::remove_if(block.uses.begin(), block.uses.end(), has_ended),
                   block.uses.end());
  block.uses.push_back({std::move(lane), tick});
}

/// Takes back the withheld blocks whose uses have passed, and returns whether there were any.
bool OrderedBlocks::collect() {
  streams_.start_round();
  const size_t before = withheld_.size();
  for (auto block = withheld_.begin(); block != withheld_.end();) {
    // Work on the pool's own stream need not have passed: what takes the block next comes after it.
    Use& last_free = pools_[block->range->region->pool].last_free;
    const bool at_home = block->own.lane == last_free.lane;
    bool is_free = at_home || streams_.has_passed(block->own);
    for (const Use& use : block->uses) is_free = streams_.has_passed(use) && is_free;
    if (!is_free) {
      ++block;
      continue;
    }
    if (at_home) last_free.tick = std::max(last_free.tick, block->own.tick);
    end(*block);
    block = withheld_.erase(block);
  }
  return withheld_.size() != before;
}

/// Waits for the device, if any memory that is not live may still be in use.
void OrderedBlocks::settle() {
  const auto is_busy = [&](const Pool& pool) { return !streams_.is_known_passed(pool.last_free); };
  if (!withheld_.empty() || std::any_of(pools_.begin(), pools_.end(), is_busy))
    streams_.synchronize();
  for (; !withheld_.empty(); withheld_.pop_front()) end(withheld_.front());
}

void OrderedBlocks::end(const Block& block) noexcept {
  --pools_[block.range->region->pool].blocks;
  heap_.give_back(block.range);
}

}  // namespace allocator::core
