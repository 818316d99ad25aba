#pragma once

#include <array>

#include "arena/heap/heap.hpp"
#include "arena/host/span.hpp"

namespace allocator::core {

/// Cuts 64 KiB pages into slots of one size class each. The spans are the caller's. Not
/// thread-safe.
class Slabs {
 public:
  /// Threads draw on different slabs, so that their records do not share cache lines.
  static constexpr unsigned kShards = 8;

  explicit Slabs(Heap& heap) : heap_(heap) {}

  /// Takes from a slab that is there already. The record is null if the shard's are all full.
  Slot take(unsigned size_class, unsigned shard) noexcept;

  /// Returns whether that was the slab's last block. If so, the slab has ended.
  bool give_back(Span& slab, uintptr_t address) noexcept;

  /// Makes `span` a new slab of the shard.
  Refusal add(Span& span, unsigned size_class, unsigned shard, Effort effort);

  /// Gives the shard a slab that decommit() has set aside, if there is one and the limit allows.
  bool recommit(unsigned size_class, unsigned shard) noexcept;

  /// Decommits every system page that holds only free slots, so that a few survivors do not keep
  /// whole slabs. Such a slab serves no block until it is recommitted.
  void decommit() noexcept;

  /// The bytes of free slots that decommit() has not looked at since they were freed.
  size_t freed_bytes() const noexcept { return freed_bytes_; }

 private:
  /// The lists of decommitted slabs take the place of one more shard.
  static constexpr unsigned kDecommitted = kShards;

  bool decommit(const Span& slab) noexcept;
  void move(Span& slab, unsigned shard) noexcept;
  void link(Span& slab) noexcept;
  void unlink(Span& slab) noexcept;

  Heap& heap_;
  /// The slabs that have a free slot.
  std::array<std::array<Span*, kSmallClasses>, kShards + 1> open_{};
  size_t freed_bytes_ = 0;
};

}  // namespace allocator::core
