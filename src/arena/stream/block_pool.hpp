#pragma once

#include "arena/heap/heap.hpp"
#include "arena/stream/timelines.hpp"

namespace allocator::core {

/// A set of regions whose free memory one stream may use at once. Work on that stream may still be
/// queued on the free memory, but whatever the stream does next comes after it. A pool with no
/// stream holds only memory on which no work is pending. Not thread-safe.
class BlockPool {
 public:
  /// `number` is one of the heap's pools, which nobody else takes from.
  BlockPool(Heap& heap, size_t number) : heap_(heap), number_(number) {}

  /// Takes a range from this pool's regions, whichever pool the request names.
  Result<PlacedRange> take(RangeRequest request);

  /// Gives back a range that nothing uses, except the pool's stream up to `last_use`.
  void give_back(Range* range, Tick last_use) noexcept;

  /// Hands the pool to another stream. Its pending work must have passed.
  void assign(SharedTimeline stream) noexcept;

  const SharedTimeline& stream() const noexcept { return pending_.timeline; }
  /// The work that may still be queued on its free memory.
  const Use& pending() const noexcept { return pending_; }
  bool is_empty() const noexcept { return taken_ == 0; }

  /// Whether its free memory has been released for another pool's sake, since it got its stream.
  bool was_trimmed() const noexcept { return was_trimmed_; }
  void mark_trimmed() noexcept { was_trimmed_ = true; }

 private:
  Result<PlacedRange> take_tightly(const RangeRequest& request, Zone zone);

  Heap& heap_;
  const size_t number_;
  Use pending_;
  size_t taken_ = 0;
  bool was_trimmed_ = false;
};

}  // namespace allocator::core
