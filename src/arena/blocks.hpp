#pragma once

#include <array>

#include "arena/heap.hpp"
#include "arena/span.hpp"
#include "base/pool.hpp"

namespace allocator::core {

/// Turns the heap's ranges into blocks that can be found again by address. Not thread-safe.
class Blocks {
 public:
  /// Threads draw on different slabs, so that their records do not share cache lines.
  static constexpr unsigned kShards = 8;

  Blocks(Arena* arena, Heap& heap) : arena_(arena), heap_(heap) {}

  /// Returns a free block, or a null record with the reason in `request`.
  Slot take(Request& request, unsigned shard);

  /// Takes from a slab that is there already; the record is null if all are full.
  Slot take_spare(unsigned size_class, unsigned shard) noexcept;

  void give_back(uintptr_t address) noexcept;

  /// Resizes a block that has no class, without copying most of it. Its address may change.
  bool resize(Span& span, Request& request);

 private:
  Span* make_span(Request& request, Zone zone, unsigned size_class);
  bool add_slab(Request& request, unsigned size_class, unsigned shard);
  void end_span(Span* span) noexcept;
  void link(Span* slab) noexcept;
  void unlink(Span* slab) noexcept;

  Arena* arena_;
  Heap& heap_;
  Pool<Span> spans_;
  /// The slabs that have a free slot.
  std::array<std::array<Span*, kSmallClasses>, kShards> open_slabs_{};
};

}  // namespace allocator::core
