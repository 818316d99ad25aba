// NumPy's data-memory handler (NEP 49).
#include <algorithm>
#include <cstring>
#include <utility>

#include "abi/barrier.hpp"
#include "hooks/hooks.h"
#include "hooks/route.hpp"

namespace allocator::core {
namespace {

/// The layout of version 1 of PyDataMem_Handler.
struct Handler {
  char name[127];
  uint8_t version;
  void* context;
  void* (*allocate)(void* context, size_t size);
  void* (*allocate_zeroed)(void* context, size_t count, size_t item_size);
  void* (*reallocate)(void* context, void* block, size_t size);
  void (*free)(void* context, void* block, size_t size);
};

constexpr size_t kAlignment = ALLOCATOR_MIN_ALIGNMENT;
constexpr const char* kNumpysName = "default_allocator";

const Client kNumpy = client_named("numpy");

const Handler* previous;
HugePages huge_pages;
ALLOCATOR_FAST_TLS size_t refused_size;
std::atomic<size_t> unclaimed_refusals{0};

Request request_for(size_t size, bool zeroed) {
  return {size, kAlignment, kNumpy, ALLOCATOR_STREAM_DEFAULT, zeroed, huge_pages};
}

/// NumPy hears of a refusal by a null, and the Python side then adds the reason. `serve` gets at
/// least one byte, since only a real block can be told from a foreign one when it is freed.
template <typename Serve>
[[gnu::noinline]] void* block_or_null(size_t size, Serve serve) noexcept {
  uintptr_t address = 0;
  if (guarded([&] { address = serve(std::max<size_t>(size, 1)); })) {
    refused_size = size;
    ++unclaimed_refusals;
  }
  return as_pointer(address);
}

void* allocate(void*, size_t size) {
  Arena* arena = arena_for(kNumpy);
  if (ALLOCATOR_UNLIKELY(arena == nullptr)) return previous->allocate(previous->context, size);
  const uintptr_t address = arena->try_allocate(size, kAlignment, kNumpy);
  if (ALLOCATOR_LIKELY(address != 0)) return as_pointer(address);
  return block_or_null(size, [arena](size_t n) { return arena->allocate(request_for(n, false)); });
}

void* allocate_zeroed(void*, size_t count, size_t item_size) {
  Arena* arena = arena_for(kNumpy);
  if (arena == nullptr) return previous->allocate_zeroed(previous->context, count, item_size);
  size_t size;
  if (__builtin_mul_overflow(count, item_size, &size)) size = SIZE_MAX;
  if (const uintptr_t address = arena->try_allocate(size, kAlignment, kNumpy)) {
    return std::memset(as_pointer(address), 0, size);
  }
  return block_or_null(size, [arena](size_t n) { return arena->allocate(request_for(n, true)); });
}

void* reallocate(void*, void* block, size_t size) {
  if (block == nullptr) return allocate(nullptr, size);
  const Span* span = AddressMap::find(as_address(block));
  // A foreign block stays foreign, since nobody tells us how much of it to copy.
  if (span == nullptr) return previous->reallocate(previous->context, block, size);
  return block_or_null(size, [arena = span->arena, block](size_t n) {
    return arena->reallocate(as_address(block), request_for(n, false));
  });
}

/// The size can be wrong for arrays with a zero dimension, so ours goes by the arena's own record.
void free(void*, void* block, size_t size) {
  if (!free_if_ours(block, kNumpy)) previous->free(previous->context, block, size);
}

Handler handler = {"allocator", 1, nullptr, allocate, allocate_zeroed, reallocate, free};

}  // namespace
}  // namespace allocator::core

using namespace allocator::core;

allocator_status allocator_private_attach_numpy(void* numpys_own, int wants_huge_pages,
                                                void** ours) {
  return guarded([&] {
    const auto* found = static_cast<const Handler*>(numpys_own);
    if (found != &handler) {
      if (found->version != 1 || std::strcmp(found->name, kNumpysName) != 0) {
        reject("its default memory handler is not the one that we know");
      }
      previous = found;
    }
    huge_pages = wants_huge_pages != 0 ? HugePages::always : HugePages::never;
    *ours = &handler;
  });
}

void allocator_private_name_numpy_handler(int ours) {
  std::strcpy(handler.name, ours != 0 ? "allocator" : kNumpysName);
}

int allocator_private_claim_numpy_refusal(size_t size) {
  if (size == 0 || std::exchange(refused_size, 0) != size) return false;
  --unclaimed_refusals;
  return true;
}

size_t allocator_private_unclaimed_numpy_refusals(void) { return unclaimed_refusals; }
