#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "arena/blocks.hpp"
#include "arena/ledger.hpp"
#include "arena/span.hpp"
#include "base/compiler.hpp"
#include "base/sanitizers.hpp"

namespace allocator::core {

/// One thread's free blocks in one arena, by class.
///
/// Its thread calls try_allocate() and try_free() with no lock and no atomic instruction. All else
/// needs the arena's lock, and from another thread also ThreadCaches::pause().
class alignas(64) ThreadCache {
 public:
  ThreadCache(Arena* arena, unsigned shard);

  /// The calling thread's cache for `arena`, which becomes its recent one, or null if it has none.
  static ThreadCache* find(const Arena* arena) noexcept {
    ThreadCache* cache = first_of_thread_;
    return cache == nullptr || cache->arena() == arena ? cache : search(arena);
  }

  /// Null once the arena has let go of it.
  Arena* arena() const noexcept { return arena_.load(std::memory_order_acquire); }

  /// From the thread's recent cache, if that is `arena`'s. False if the arena must be asked.
  ALLOCATOR_INLINE static bool try_allocate(const Arena* arena, size_t size, size_t alignment,
                                            Client client, uintptr_t& address) noexcept {
    ThreadCache* cache = first_of_thread_;
    if (ALLOCATOR_UNLIKELY(size - 1 >= kLargestCached || alignment > kLargestSmall || !cache))
      return false;
    const Visit visit(*cache);
    if (ALLOCATOR_UNLIKELY(!visit.allowed(arena))) return false;
    Bin& bin = cache->bins_[kClassOfGrain[last_byte(size, alignment) / Ranges::kGrain]];
    if (ALLOCATOR_UNLIKELY(!bin.offers(alignment))) return false;
    if (ALLOCATOR_UNLIKELY(!cache->ledger_.count_allocation_up_to(kUntoldBytes, client, size)))
      return false;
    const Slot slot = bin.pop();
    *slot.record = Record::live(client, size);
    address = slot.address;
    if (asan::kIsCompiledIn) asan::unpoison({address, address + size});
    return true;
  }

  /// Into the same cache. False if the arena must be asked, as it is for a block that is not live
  /// or not `client`'s.
  ALLOCATOR_INLINE static bool try_free(const Span& span, uintptr_t address,
                                        Client client) noexcept {
    ThreadCache* cache = first_of_thread_;
    Record* record;
    if (ALLOCATOR_UNLIKELY(cache == nullptr || !span.find_record(address, record))) return false;
    const size_t size = record->size_if_held_by(client);
    if (ALLOCATOR_UNLIKELY(size > kLargestCached)) return false;
    const Arena* arena = span.arena;
    Bin& bin = cache->bins_[span.size_class];
    const Visit visit(*cache);
    if (ALLOCATOR_UNLIKELY(!visit.allowed(arena) || bin.is_full())) return false;
    if (ALLOCATOR_UNLIKELY(cache->ledger_.live_bytes() < cache->floor_)) return false;
    cache->ledger_.count_free(client, size);
    if (asan::kIsCompiledIn) asan::poison({address, address + size});
    bin.push({address, record});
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
  static constexpr int64_t kUntoldBytes = 3 * MiB;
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
    bool allowed(const Arena* arena) const noexcept {
      return cache_.open_to_.load(std::memory_order_acquire) == arena;
    }

   private:
    ThreadCache& cache_;
  };

  /// A stack of free blocks.
  struct alignas(32) Bin {
    Slot* bottom;
    Slot* top;
    Slot* end;

    bool is_full() const noexcept { return top == end; }
    bool offers(size_t alignment) const noexcept {
      return top != bottom &&
             (alignment <= Ranges::kGrain || (top[-1].address & (alignment - 1)) == 0);
    }
    Slot pop() noexcept { return *--top; }
    void push(Slot slot) noexcept {
      *top++ = slot;
      *slot.record = Record::free();
    }
  };

  static ThreadCache* search(const Arena* arena) noexcept;

  static inline ALLOCATOR_FAST_TLS ThreadCache* first_of_thread_ = nullptr;

  std::atomic<Arena*> arena_;
  /// The arena, or null while the cache is paused: one comparison checks both.
  std::atomic<const Arena*> open_to_;
  std::atomic<bool> busy_{false};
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
