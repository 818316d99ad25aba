#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "arena/blocks.hpp"
#include "arena/ledger.hpp"
#include "arena/span.hpp"
#include "base/compiler.hpp"

namespace allocator::core {

/// One thread's free blocks in one arena, by class.
///
/// Its thread calls try_allocate() and try_free() with no lock and no atomic instruction. All else
/// needs the arena's lock, and from another thread also ThreadCaches::pause().
class alignas(64) ThreadCache {
 public:
  ThreadCache(Arena* arena, unsigned shard);

  /// The calling thread's cache if it used `arena` last, or else null.
  static ThreadCache* recent(const Arena* arena) noexcept {
    ThreadCache* cache = first_of_thread_;
    return ALLOCATOR_LIKELY(cache != nullptr && cache->arena() == arena) ? cache : nullptr;
  }

  /// The calling thread's cache for `arena`, which becomes the recent one, or null if it has none.
  static ThreadCache* find(const Arena* arena) noexcept {
    ThreadCache* cache = recent(arena);
    return cache != nullptr || first_of_thread_ == nullptr ? cache : search(arena);
  }

  /// Null once the arena has let go of it.
  Arena* arena() const noexcept { return arena_.load(std::memory_order_acquire); }

  /// Zero if the arena must be asked.
  ALLOCATOR_INLINE uintptr_t try_allocate(unsigned size_class, size_t size, size_t alignment,
                                          Client client) noexcept {
    const Visit visit(*this);
    if (ALLOCATOR_UNLIKELY(!visit.allowed() || ledger_.live_bytes() > kUntoldBytes)) return 0;
    const Slot slot = pop(size_class, alignment);
    if (ALLOCATOR_UNLIKELY(slot.record == nullptr)) return 0;
    *slot.record = Record::live(client, size);
    ledger_.count_allocation(client, size);
    return slot.address;
  }

  /// False if the arena must be asked.
  ALLOCATOR_INLINE bool try_free(unsigned size_class, Slot slot, Record record) noexcept {
    const Visit visit(*this);
    if (ALLOCATOR_UNLIKELY(!visit.allowed() || ledger_.live_bytes() < floor_)) return false;
    if (ALLOCATOR_UNLIKELY(!push(size_class, slot))) return false;
    ledger_.count_free(record.client(), record.size());
    return true;
  }

  /// A block of the request's class or a little larger; the record is null if there is none.
  Slot take(unsigned size_class, size_t alignment) noexcept;
  /// Keeps a block, giving older ones of its class back if there is no room.
  void keep(unsigned size_class, Slot slot, Blocks& blocks) noexcept;
  void refill(unsigned size_class, Blocks& blocks) noexcept;
  /// Gives every block back. The next free then goes to the arena, which so learns of idle memory.
  void drain(Blocks& blocks) noexcept;

  unsigned shard() const noexcept { return shard_; }
  Ledger& ledger() noexcept { return ledger_; }

 private:
  friend class ThreadCaches;

  /// How far the ledger may drift before the arena is told: the error of peak_live_bytes.
  static constexpr int64_t kUntoldBytes = 3 * MiB - kLargestCached;
  static constexpr uint32_t kDepth = 32;

  /// The thread's half of Dekker's protocol. The fence that it needs between the store and the load
  /// is supplied, when it matters, by the pausing thread's membarrier.
  class Visit {
   public:
    explicit Visit(ThreadCache& cache) noexcept : cache_(cache) {
      cache.busy_.store(true, std::memory_order_relaxed);
      std::atomic_signal_fence(std::memory_order_seq_cst);
    }
    ~Visit() { cache_.busy_.store(false, std::memory_order_release); }
    bool allowed() const noexcept { return !cache_.paused_.load(std::memory_order_acquire); }

   private:
    ThreadCache& cache_;
  };

  struct Bin {
    uint32_t count;
    uint32_t depth;
  };

  static ThreadCache* search(const Arena* arena) noexcept;

  ALLOCATOR_INLINE Slot pop(unsigned size_class, size_t alignment) noexcept {
    Bin& bin = bins_[size_class];
    if (ALLOCATOR_UNLIKELY(bin.count == 0)) return {};
    const Slot slot = slots_[size_class][bin.count - 1];
    if (ALLOCATOR_UNLIKELY(alignment > Ranges::kGrain && (slot.address & (alignment - 1)) != 0))
      return {};
    --bin.count;
    return slot;
  }

  ALLOCATOR_INLINE bool push(unsigned size_class, Slot slot) noexcept {
    Bin& bin = bins_[size_class];
    if (ALLOCATOR_UNLIKELY(bin.count == bin.depth)) return false;
    slots_[size_class][bin.count++] = slot;
    *slot.record = Record::free();
    return true;
  }

  static inline ALLOCATOR_FAST_TLS ThreadCache* first_of_thread_ = nullptr;

  std::atomic<Arena*> arena_;
  std::atomic<bool> busy_{false};
  std::atomic<bool> paused_{false};
  const unsigned shard_;
  /// A free is cached while the ledger is at least this. Above any value while the cache is empty.
  int64_t floor_ = INT64_MAX;
  ThreadCache* next_of_thread_ = nullptr;
  Ledger ledger_;
  /// The last bin, of kUncached, has no depth.
  std::array<Bin, kClasses + 1> bins_{};
  /// Not initialised, so that unused classes stay out of memory. The spare slot keeps the tops of
  /// the bins in different sets of the processor's cache.
  Slot slots_[kClasses][kDepth + 1];
};

}  // namespace allocator::core
