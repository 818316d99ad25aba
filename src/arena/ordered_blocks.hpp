#pragma once

#include <list>
#include <unordered_map>
#include <vector>

#include "arena/heap.hpp"
#include "arena/streams.hpp"

namespace allocator::core {

/// The blocks of every arena but the host's own, on which work may still be queued when they are
/// freed.
///
/// Each stream has a pool of regions. A block that only that stream used goes straight back there,
/// with no call to the driver, since the stream's later work comes after. Any other is withheld
/// until all its uses have passed; so is all pinned memory, which the host writes at once. Memory
/// changes streams with an empty pool whose work has passed, or, when the arena can grow no more,
/// after a synchronisation. Not thread-safe.
class OrderedBlocks {
 public:
  struct Block {
    Range* range;
    size_t size;
    Client client;
    /// The stream that it was allocated on, and once it has been freed, the tick of that.
    Use own;
    /// By other streams, and by copies. A tick of kUntilFreed stands for that of the free.
    std::vector<Use> uses;
  };

  OrderedBlocks(Backend& backend, Heap& heap);

  /// Zero if there is no room, with the reason in `request`.
  uintptr_t take(Request& request, Client client);
  void give_back(Block& block, Stream stream) noexcept;
  Block* find(uintptr_t address) noexcept;

  void record_stream(Block& block, Stream stream);
  void record_work(Block& block, Stream stream);
  void order_after(Block& block, Stream own, Stream stream);

  /// Waits for the device, unless that fails, and then releases all that is idle.
  void release_idle() noexcept;

 private:
  static constexpr Tick kUntilFreed = UINT64_MAX;

  struct Pool {
    /// Its stream, and the last free that went straight back. Pinned memory has neither.
    Use last_free;
    size_t blocks = 0;
  };

  size_t pool_of(const LanePointer& lane);
  Range* find_room(Request& request);
  Range* attempt(Request& request, Effort effort);
  void add_use(Block& block, LanePointer lane, Tick tick);
  bool collect();
  void settle();
  void end(const Block& block) noexcept;

  Backend& backend_;
  Heap& heap_;
  const Capabilities capabilities_;
  const size_t memory_bytes_;
  Streams streams_;
  std::vector<Pool> pools_{1};
  size_t next_reassigned_ = 0;
  /// Blocks move between these as nodes, so that a free never allocates.
  std::list<Block> live_, withheld_;
  std::unordered_map<uintptr_t, std::list<Block>::iterator> index_;
};

}  // namespace allocator::core
