#pragma once

#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "arena/address_map.hpp"
#include "arena/blocks.hpp"
#include "arena/debugger.hpp"
#include "arena/faults.hpp"
#include "arena/heap.hpp"
#include "arena/observer.hpp"
#include "arena/ordered_blocks.hpp"
#include "arena/thread_caches.hpp"
#include "base/lock.hpp"
#include "base/time_budget.hpp"
#include "device/backend.hpp"

namespace allocator::core {

/// Serves blocks of one device's memory to any thread. allocator.h states the contracts; failures
/// are thrown as Error. An arena ends itself once it has no references and no live blocks.
///
/// arena.cpp has the paths of a block of the host's own, arena_ordered.cpp those of any other, and
/// arena_upkeep.cpp the rest.
class Arena {
 public:
  /// Unless `given` is empty, it is all the memory that the arena serves.
  static Arena* create(Device device, const allocator_arena_options& options,
                       std::unique_ptr<Backend> backend, Interval given = {});
  void call_at_end(void (*function)(void*), void* context) noexcept {
    at_end_.function = function;
    at_end_.context = context;
  }
  void retain() noexcept { references_.fetch_add(1, std::memory_order_relaxed); }
  void release() noexcept;

  /// From the calling thread's cache, if it can. `alignment` is a power of two.
  ALLOCATOR_INLINE bool try_allocate(size_t size, size_t alignment, Client client,
                                     uintptr_t& address) noexcept {
    return ThreadCache::try_allocate(this, size, alignment, client, address);
  }

  uintptr_t allocate(size_t size, size_t alignment, Client client,
                     Stream stream = ALLOCATOR_STREAM_DEFAULT);
  uintptr_t allocate_zeroed(size_t size, size_t alignment, Client client, Stream stream);
  uintptr_t reallocate(uintptr_t address, size_t size, size_t alignment, Client client,
                       Stream stream);

  /// `span` is what AddressMap has for `address`. It is quickest if the block is `client`'s.
  ALLOCATOR_INLINE static void free(const Span& span, uintptr_t address, Client client) noexcept {
    if (ALLOCATOR_UNLIKELY(!ThreadCache::try_free(span, address, client)))
      span.arena->free(address);
  }

  /// Takes any address, and reports what is not a live block.
  void free(uintptr_t address, Stream stream = ALLOCATOR_STREAM_OWN) noexcept;

  void record_stream(uintptr_t address, Stream stream);
  void record_work(uintptr_t address, Stream stream);
  void order_after(uintptr_t address, Stream own, Stream stream);
  /// Always false for the host's own blocks, which AddressMap knows.
  bool has_block(uintptr_t address) noexcept;

  Backend& backend() noexcept { return *backend_; }
  /// Lets one staged copy at a time have the whole limit.
  std::mutex& staging_mutex() noexcept { return staging_mutex_; }
  Device device() const noexcept { return device_; }
  allocator_arena_options options();
  void set_limit(size_t limit);
  void set_idle_delay(double seconds);
  void set_huge_pages(bool enabled);
  size_t trim() noexcept;
  void check(bool leaks);
  allocator_stats stats() noexcept;
  Usage usage(Client client) noexcept;
  void reset_peaks() noexcept;

  /// While there is an observer, threads cache nothing.
  void add_observer(Observer* observer);
  void remove_observer(Observer* observer) noexcept;

 private:
  friend class Registry;
  friend struct std::default_delete<Arena>;

  /// Holds the lock for a call that may leave memory idle, or the arena without a purpose, and
  /// tells the registry of either afterwards: its lock comes before ours.
  class Call {
   public:
    explicit Call(Arena& arena) noexcept : arena_(arena) { arena.lock_.lock(); }
    ~Call();

   private:
    Arena& arena_;
  };

  Arena(Device device, const allocator_arena_options& options, std::unique_ptr<Backend> backend,
        Interval given);
  ~Arena() = default;

  uintptr_t allocate_filled(size_t size, size_t alignment, Client client, Stream stream,
                            const std::function<void(uintptr_t, Stream)>& fill);
  uintptr_t reallocate_ordered(uintptr_t address, size_t size, size_t alignment, Client client,
                               Stream stream);

  // With the lock held:
  uintptr_t allocate(Request& request, Client client);
  uintptr_t allocate_ordered(Request& request, Client client);
  void free_ordered(uintptr_t address, Stream stream) noexcept;
  OrderedBlocks::Block& find_ordered(uintptr_t address);
  void tell_resized(uintptr_t from, uintptr_t to, const Request& request, Client client) noexcept;
  Slot take(Request& request, unsigned shard);
  bool resize(Span& span, Record& record, Request& request, Client client);
  [[noreturn]] void refuse(size_t size, Refusal refusal);
  ThreadCache* own_cache(bool create) noexcept;
  Record* find_live(uintptr_t address, Span*& span) const noexcept;
  size_t size_of(const Span& span, Record record, uintptr_t address) const noexcept;
  void report_bad_free(uintptr_t address) noexcept;
  void drain(ThreadCache& cache) noexcept;
  void drain_caches() noexcept;
  void settle_ledger() noexcept;
  void release_all_idle() noexcept;
  bool is_fragmented() noexcept;
  std::string describe_leaks();

  // For the registry, which holds its own lock:
  double tend(double now) noexcept;
  void retire(ThreadCache& cache) noexcept;
  bool close() noexcept;
  void before_fork() noexcept;
  void after_fork(bool in_child) noexcept;
  void report_at_exit(bool leaks) noexcept;

  /// First, so that it is called when all else has ended.
  struct AtEnd {
    void (*function)(void*) = nullptr;
    void* context = nullptr;
    ~AtEnd() {
      if (function != nullptr) function(context);
    }
  } at_end_;
  const Device device_;
  const std::unique_ptr<Backend> backend_;
  /// Where zero bytes are: aligned for any request, and never in a block.
  uintptr_t empty_block_ = ALLOCATOR_MAX_ALIGNMENT;
  const bool debug_;
  std::atomic<size_t> references_{1};
  std::mutex staging_mutex_;

  alignas(64) Lock lock_;
  bool caching_;
  bool closed_ = false;
  /// Whether a thread has cached a block since the last drain.
  bool has_cached_ = false;
  /// Rounds of tending until the holes that frees have left are old enough to release.
  int unsettled_rounds_ = 0;
  /// Whether the registry knows that there is idle memory to tend.
  bool tended_ = false;
  std::unique_ptr<Debugger> debugger_;
  Ledger ledger_;
  Heap heap_;
  Blocks blocks_;
  /// In place of the blocks above and the caches, for every arena but the host's own.
  std::unique_ptr<OrderedBlocks> ordered_;
  ThreadCaches caches_;
  /// Caches are drained before the arena grows, unless they refill so fast that they are needed.
  TimeBudget draining_{0.01, 0.005};
  TimeBudget hollowing_{0.01, 0.05};
  double idle_delay_;
  double last_tended_ = 0;
  uint64_t failures_ = 0;
  Faults faults_;
  std::vector<Observer*> observers_;
};

}  // namespace allocator::core
