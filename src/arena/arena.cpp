// The paths of a block that the thread's cache could not serve.
#include "arena/arena.hpp"

#include <algorithm>
#include <new>

#include "arena/registry.hpp"
#include "base/error.hpp"
#include "base/sanitizers.hpp"

namespace allocator::core {
namespace {

/// Less is not worth a thread: a process's second thread makes all its mutexes slower.
constexpr size_t kLeastTended = 1 * MiB;

}  // namespace

Arena::Call::~Call() {
  Arena& arena = arena_;
  const Pages& pages = arena.heap_.pages();
  const bool finished = arena.closed_ && arena.ledger_.live_blocks() == 0;
  const bool needs_tending =
      !arena.tended_ &&
      (arena.has_cached_ || arena.unsettled_rounds_ != 0 || pages.idle_bytes() != 0) &&
      pages.reserved_bytes() >= kLeastTended && std::isfinite(arena.idle_delay_);
  if (needs_tending) {
    arena.tended_ = true;
    arena.last_tended_ = read_clock();
  }
  arena.lock_.unlock();
  if (finished) {
    Registry::instance().destroy(&arena);
  } else if (needs_tending || Tender::wants_retry()) {
    Registry::instance().wake();
  }
}

uintptr_t Arena::allocate(size_t size, size_t alignment, Client client, Stream stream) {
  if (size == 0) return empty_block_;
  // A thread that goes back and forth between arenas still needs no lock.
  uintptr_t address;
  if (size <= kLargestCached && ThreadCache::find(this) != nullptr &&
      try_allocate(size, alignment, client, address)) {
    return address;
  }
  Request request{size, alignment, stream};
  const Call call(*this);
  return allocate(request, client);
}

uintptr_t Arena::allocate_zeroed(size_t size, size_t alignment, Client client, Stream stream) {
  if (size == 0) return empty_block_;
  if (ordered_ != nullptr) {
    return allocate_filled(size, alignment, client, stream, [&](uintptr_t address, Stream on) {
      backend_->zero({address, address + size}, on);
    });
  }
  Request request{size, alignment, stream, true};
  uintptr_t address;
  if (!try_allocate(size, alignment, client, address)) {
    const Call call(*this);
    address = allocate(request, client);
  }
  const Interval block{address, address + size};
  const Interval zeros = request.zeros.within(block);
  if (zeros.empty()) {
    backend_->zero(block, stream);
  } else {
    backend_->zero({block.begin, zeros.begin}, stream);
    backend_->zero({zeros.end, block.end}, stream);
  }
  return address;
}

uintptr_t Arena::reallocate(uintptr_t address, size_t size, size_t alignment, Client client,
                            Stream stream) {
  if (address == 0 || address == empty_block_) return allocate(size, alignment, client, stream);
  if (ordered_ != nullptr) return reallocate_ordered(address, size, alignment, client, stream);
  uintptr_t copy = empty_block_;
  size_t kept = 0;
  {
    const Call call(*this);
    own_cache(false);
    Span* span;
    Record* record = find_live(address, span);
    if (record == nullptr) reject(format_address(address) + " is not a live block of this arena");
    const size_t old_size = size_of(*span, *record, address);
    kept = std::min(size, old_size);
    Request request{size, alignment, stream};
    if (size != 0) {
      const size_t offset = address - span->address;
      if (resize(*span, *record, request, client)) {
        const uintptr_t resized = span->address + offset;
        asan::poison({address, address + old_size});
        asan::unpoison({resized, resized + size});
        tell_resized(address, resized, request, client);
        return resized;
      }
      request = {size, alignment, stream};
      copy = allocate(request, client);
    }
  }
  backend_->copy(copy, address, kept, stream);
  free(address);
  return copy;
}

void Arena::tell_resized(uintptr_t from, uintptr_t to, const Request& request,
                         Client client) noexcept {
  for (Observer* observer : observers_) {
    observer->freed(from);
    observer->allocated(to, request, client);
  }
}

void Arena::free(uintptr_t address, Stream stream) noexcept {
  if (address == 0 || address == empty_block_) return;
  const Call call(*this);
  if (ordered_ != nullptr) return free_ordered(address, stream);
  Span* span;
  Record* record = find_live(address, span);
  if (record == nullptr) return report_bad_free(address);

  const bool cacheable = span->size_class != kUncached;
  ThreadCache* cache = own_cache(cacheable);
  const size_t size = size_of(*span, *record, address);
  ledger_.count_free(record->client(), size);
  asan::poison({address, address + size});
  *record = Record::free();
  for (Observer* observer : observers_) observer->freed(address);
  unsettled_rounds_ = 2;
  if (debugger_ != nullptr) {
    debugger_->hold(address);
  } else if (cacheable && cache != nullptr) {
    cache->keep(span->size_class, {address, record}, blocks_);
    has_cached_ = true;
  } else {
    blocks_.give_back(address);
    if (heap_.pages().hoards_addresses()) heap_.release_idle(false);
  }
}

uintptr_t Arena::allocate(Request& request, Client client) {
  const size_t size = request.size;
  // Nothing that could be reclaimed would help these.
  if (size > heap_.pages().limit()) refuse(size, Refusal::limit);
  if (size >= kAddressSpace / 2) refuse(size, Refusal::system);
  if (ordered_ != nullptr) return allocate_ordered(request, client);
  if (debugger_ != nullptr) request.size += Debugger::kGuard;

  const unsigned size_class = class_for(request.size, request.alignment);
  ThreadCache* cache = own_cache(size_class != kUncached);
  Slot slot = cache != nullptr ? cache->take(size_class, request.alignment) : Slot{};
  if (slot.record == nullptr) {
    slot = take(request, cache != nullptr ? cache->shard() : 0);
    if (slot.record == nullptr) refuse(size, request.refusal);
    if (cache != nullptr) cache->refill(size_class, blocks_);
  }
  if (debugger_ != nullptr) {
    try {
      debugger_->watch(slot.address, size, client);
    } catch (const std::bad_alloc&) {
      blocks_.give_back(slot.address);
      refuse(size, Refusal::system);
    }
  }
  *slot.record = Record::live(client, size);
  ledger_.count_allocation(client, size);
  asan::unpoison({slot.address, slot.address + size});
  request.size = size;
  for (Observer* observer : observers_) observer->allocated(slot.address, request, client);
  return slot.address;
}

/// Tries with more and more effort. A failure leaves nothing idle in the arena.
Slot Arena::take(Request& request, unsigned shard) {
  Slot slot{};
  const auto attempt = [&](Effort effort) {
    request.effort = effort;
    try {
      slot = blocks_.take(request, shard);
    } catch (const std::bad_alloc&) {  // of our own tables
      // GCC 12 drops the store that came before an assignment, even if the call in it throws.
      slot = {};
      request.refusal = Refusal::system;
    }
    return slot.record != nullptr;
  };
  if (attempt(Effort::reuse)) return slot;
  if (has_cached_ && draining_.has_credit()) draining_.spend([&] { drain_caches(); });
  if (unsettled_rounds_ != 0 && is_fragmented() && hollowing_.has_credit()) {
    hollowing_.spend([&] { heap_.hollow_out(false); });
  }
  if (attempt(Effort::grow)) return slot;
  release_all_idle();
  if (attempt(Effort::grow)) return slot;
  if (request.refusal == Refusal::limit && attempt(Effort::squeeze)) return slot;
  heap_.release_idle(false);  // the addresses that were reserved for nothing
  return slot;
}

/// Without copying the block, or not at all.
bool Arena::resize(Span& span, Record& record, Request& request, Client client) {
  const size_t old_size = span.size_of(record);
  const size_t size = request.size;
  if (debugger_ != nullptr || size >= kAddressSpace / 2) return false;
  if (span.size_class != kUncached) {
    // Every slot of a slab has the alignment that the first and its size have in common.
    const size_t capacity = class_size(span.size_class);
    const bool aligned = (span.address | span.slot_size) % request.alignment == 0;
    if (!aligned || size > capacity || size < capacity / 2) return false;
  } else {
    if (span.address % request.alignment != 0 || size < AddressMap::kCell) return false;
    request.effort = Effort::grow;
    try {
      if (!blocks_.resize(span, request)) {
        if (request.refusal != Refusal::limit) return false;
        release_all_idle();
        if (!blocks_.resize(span, request)) return false;
      }
    } catch (const std::bad_alloc&) {  // of our own tables
      return false;
    }
  }
  ledger_.count_free(record.client(), old_size);
  ledger_.count_allocation(client, size);
  record = Record::live(client, size);
  return true;
}

void Arena::refuse(size_t size, Refusal refusal) {
  ++failures_;
  settle_ledger();
  const Pages& pages = heap_.pages();
  const std::string detail = backend_->last_refusal();
  const bool only_pages_exceed = size <= saturating_subtract(pages.limit(), pages.reserved_bytes());
  throw Error(ALLOCATOR_OUT_OF_MEMORY,
              device_name(device_) + " cannot allocate " + format_size(size) + ": " +
                  format_size(static_cast<size_t>(ledger_.live_bytes())) + " live, " +
                  format_size(pages.reserved_bytes()) + " reserved, " +
                  (pages.limit() == SIZE_MAX ? "no limit" : "limit " + format_size(pages.limit())) +
                  (refusal == Refusal::system
                       ? "; the system refused" + (detail.empty() ? "" : ": " + detail)
                   : only_pages_exceed ? "; memory is reserved in whole pages"
                                       : ""));
}

/// Also brings the arena's live bytes up to date with the thread's, which keeps the peak exact.
ThreadCache* Arena::own_cache(bool create) noexcept {
  if (!caching_ || !observers_.empty()) return nullptr;
  ThreadCache* cache = ThreadCache::find(this);
  if (cache != nullptr) {
    ledger_.absorb_live(cache->ledger());
  } else if (create && Registry::instance().watch_thread()) {
    cache = caches_.add(this);
  }
  return cache;
}

Record* Arena::find_live(uintptr_t address, Span*& span) const noexcept {
  span = AddressMap::find(address);
  Record* record;
  const bool found = span != nullptr && span->arena == this && span->find_record(address, record);
  return found && record->is_live() ? record : nullptr;
}

size_t Arena::size_of(const Span& span, Record record, uintptr_t address) const noexcept {
  return debugger_ != nullptr ? debugger_->size_of(address) : span.size_of(record);
}

void Arena::report_bad_free(uintptr_t address) noexcept {
  faults_.report([&] {
    const std::string held = debugger_ != nullptr ? debugger_->describe_held(address) : "";
    if (!held.empty()) return "double free of " + held;
    return "double free or foreign pointer: " + format_address(address) +
           " is not a live block of this arena";
  });
}

}  // namespace allocator::core
