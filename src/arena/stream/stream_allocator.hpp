#pragma once

#include <list>
#include <unordered_map>
#include <vector>

#include "arena/common/block_allocator.hpp"
#include "arena/stream/block_pool.hpp"
#include "arena/stream/timelines.hpp"

namespace allocator::core {

/// Serves every kind of memory but pageable: memory on which work may still be queued when a block
/// is freed.
///
/// Each stream has a BlockPool. A block that only that stream used goes straight back there, with
/// no call to the driver. Any other is withheld until all its uses have passed; so is all pinned
/// memory, which the host writes at once. Memory changes streams with an empty pool whose work has
/// passed, or, when the arena can grow no more, after a wait for the device.
class StreamAllocator final : public BlockAllocator {
 public:
  explicit StreamAllocator(ArenaState& state);

  Result<Allocation> allocate(const Request& request) override;
  std::optional<LiveBlock> free(uintptr_t address, Stream stream) noexcept override;
  std::optional<LiveBlock> find(uintptr_t address) noexcept override;
  std::optional<uintptr_t> resize(uintptr_t address, const Request& request) override;

  void record_stream(uintptr_t address, Stream stream) override;
  void record_work(uintptr_t address, Stream stream) override;
  void order_after(uintptr_t address, Stream own, Stream stream) override;

  /// Releases nothing if the wait for the device fails.
  void release_idle() noexcept override;
  void release_down_to(size_t bytes) noexcept override;
  void set_idle_delay(double seconds) override;
  void after_fork(bool in_child) noexcept override;

 private:
  /// The tick of a use that lasts until its block is freed.
  static constexpr Tick kUntilFreed = UINT64_MAX;

  struct Block {
    size_t size;
    Client client;
    /// The stream that it was allocated on, and once it has been freed, the tick of that.
    Use own;
    /// Its uses by other streams, and by copies.
    std::vector<Use> uses = {};
    BlockPool* pool = nullptr;
    Range* range = nullptr;
  };

  struct PooledRange {
    BlockPool* pool;
    Range* range;
  };

  Block& live_block(uintptr_t address);
  void add_use(Block& block, SharedTimeline timeline, Tick tick);
  void wait_for(std::vector<Use> uses, Stream stream);

  Result<PooledRange> find_room(const SharedTimeline& stream, const RangeRequest& request);
  Result<PooledRange> find_room_on_idle_device(const SharedTimeline& stream, RangeRequest request);
  static Result<PooledRange> attempt(BlockPool& pool, RangeRequest request, Effort effort);
  BlockPool& pool_for(const SharedTimeline& stream);
  void bound_growth(const SharedTimeline& stream, size_t size);

  bool may_reuse_in_order(const Block& block) const noexcept;
  bool has_known_pending_use(const Block& block) const noexcept;
  bool collect();
  void drain_device();
  void release_drained() noexcept;
  void sleep_while(const int& threads) noexcept;
  bool is_drained() const noexcept;

  ArenaState& state_;
  const Capabilities capabilities_;
  const size_t memory_bytes_;
  Timelines timelines_;
  std::list<BlockPool> pools_;
  size_t next_reassigned_ = 0;
  size_t live_bytes_ = 0, peak_bytes_ = 0;
  uint64_t frees_ = 0;
  /// The arena may hold this much without looking for memory to release, since it has looked
  /// before.
  size_t accepted_bytes_ = 0;
  /// The threads that are waiting for the device, or releasing regions, without the lock. While
  /// there are any, only blocks whose work has passed go back to the pools.
  int draining_threads_ = 0;
  /// The threads that one wait has not satisfied. New requests sleep until these are done.
  int starving_threads_ = 0;
  /// The threads whose regions are out of the heap, but not yet back with the driver. The arena
  /// does not grow meanwhile, or it could pass its limit.
  int unreserving_threads_ = 0;
  /// Blocks move between these as nodes, so that a free never allocates.
  std::list<Block> live_, withheld_;
  std::unordered_map<uintptr_t, std::list<Block>::iterator> index_;
};

}  // namespace allocator::core
