#pragma once

#include <array>

#include "arena/common/request.hpp"
#include "arena/heap/heap.hpp"
#include "arena/host/address_map.hpp"
#include "arena/host/span.hpp"
#include "base/node_pool.hpp"

namespace allocator::core {

struct FreeBlock {
  Slot slot;
  /// Its addresses that are known to hold zeros.
  Interval zeros = {};
};

/// Turns the heap's ranges into blocks that can be found again by address. Not thread-safe.
class Blocks {
 public:
  /// Threads draw on different slabs, so that their records do not share cache lines.
  static constexpr unsigned kShards = 8;

  Blocks(Arena* arena, Heap& heap) : arena_(arena), heap_(heap) {
    heap.prepare_regions_with(AddressMap::prepare);
  }

  Result<FreeBlock> take(const Request& request, Effort effort, unsigned shard);

  /// Takes from a slab that is there already; the record is null if all are full.
  Slot take_spare(unsigned size_class, unsigned shard) noexcept;

  void give_back(uintptr_t address) noexcept;

  /// Resizes a block that has no class, without copying most of it. Gives its new address.
  Result<uintptr_t> resize(Span& span, const Request& request);

 private:
  Result<FreeBlock> take_slot(unsigned size_class, Effort effort, unsigned shard);
  Result<FreeBlock> take_range(const Request& request, unsigned size_class, Effort effort);
  Result<Span*> add_slab(unsigned size_class, Effort effort, unsigned shard);
  Span* make_span(Range* range, unsigned size_class) noexcept;
  void end_span(Span* span) noexcept;
  void link(Span* slab) noexcept;
  void unlink(Span* slab) noexcept;

  Arena* arena_;
  Heap& heap_;
  NodePool<Span> spans_;
  /// The slabs that have a free slot.
  std::array<std::array<Span*, kSmallClasses>, kShards> open_slabs_{};
};

}  // namespace allocator::core
