#include "hooks/malloc.hpp"

#include <dlfcn.h>
#include <sys/auxv.h>

#include <cerrno>
#include <cstdlib>
#include <utility>

#include "abi/barrier.hpp"
#include "hooks/hooks.h"
#include "hooks/loaded_library.hpp"
#include "hooks/route.hpp"

namespace allocator::core {
namespace {

using preload::Answer;

static_assert(preload::kServedAlignment == ALLOCATOR_MIN_ALIGNMENT);

const Client kMalloc = client_named("malloc");

/// The dynamic loader frees thread-local storage while it holds a lock that starting our purge
/// thread needs. So its requests stay with the system.
Interval loader_code;

/// Blocks that were freed by a thread that held one of our locks, as from a wrapper of madvise.
/// Each holds the address of the next.
std::atomic<void*> deferred_frees{nullptr};

class KeptErrno {
 public:
  ~KeptErrno() { errno = value_; }

 private:
  const int value_ = errno;
};

void defer_free(void* block) {
  void*& link = *static_cast<void**>(block);
  link = deferred_frees.load();
  while (!deferred_frees.compare_exchange_weak(link, block)) {
  }
}

void finish_deferred_frees() {
  if (ALLOCATOR_LIKELY(deferred_frees.load(std::memory_order_relaxed) == nullptr)) return;
  for (void* block = deferred_frees.exchange(nullptr); block != nullptr;)
    free_if_ours(std::exchange(block, *static_cast<void**>(block)), kMalloc);
}

/// Gives what `serve` returns. A refusal is final only for a client that the user named under a
/// limit: otherwise the system may still try.
template <typename Serve>
Answer answer(const Arena& arena, Client client, Serve serve) {
  const KeptErrno kept;
  try {
    finish_deferred_frees();
    return {true, as_pointer(serve())};
  } catch (const std::exception&) {
    return {arena.has_limit() && !is_routed_unless_limited(client), nullptr};
  }
}

Answer allocate_for_malloc(size_t size, size_t alignment, bool zeroed, const void* caller) {
  if (loader_code.contains({as_address(caller), as_address(caller) + 1})) return {};
  return serve_malloc({size, alignment, kMalloc, ALLOCATOR_STREAM_DEFAULT, zeroed});
}

Answer reallocate_for_malloc(void* block, size_t size) {
  Arena& arena = *AddressMap::find(as_address(block))->arena;
  if (locks_held != 0 || arena_for_library(kMalloc) == nullptr) return {};
  return answer(arena, kMalloc, [&] {
    return arena.reallocate(as_address(block), {size, ALLOCATOR_MIN_ALIGNMENT, kMalloc});
  });
}

size_t size_for_malloc(void* block) {
  const Span* span = AddressMap::find(as_address(block));
  return span != nullptr ? Arena::size_of(*span, as_address(block)) : 0;
}

constexpr preload::Server kServer = {allocate_for_malloc, reallocate_for_malloc,
                                     [](void* block) { return serve_free(kMalloc, block); },
                                     size_for_malloc};

/// Some code looks `free` up in the C library itself: ctypes.CDLL("libc.so.6") does, and so does
/// any library that is loaded with RTLD_DEEPBIND. It would pass our blocks to glibc, which aborts.
void redirect_lookups_in_libc(const preload::Library& preloaded) {
  void* libc = dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD);
  for (const auto& [name, own, next] : preloaded.takers) {
    // If another malloc is preloaded, such code fails without us too.
    if (libc != nullptr && dlsym(libc, name) == next)
      LoadedLibrary(libc).redirect_export(name, own);
  }
}

void attach_malloc() {
  const auto describe =
      reinterpret_cast<preload::Library (*)()>(dlsym(RTLD_DEFAULT, preload::kDescribeFunction));
  if (describe == nullptr) reject("only `allocator run` can serve it");
  const preload::Library preloaded = describe();
  if (!preloaded.is_first(std::malloc, std::free)) reject("another malloc comes before ours");
  loader_code = LoadedLibrary::addresses_around(getauxval(AT_BASE));
  redirect_lookups_in_libc(preloaded);
  preloaded.attach(&kServer);
}

}  // namespace

Answer serve_malloc(Request request) noexcept {
  Arena* arena = arena_for_library(request.client);
  if (arena == nullptr || locks_held != 0 || request.alignment > ALLOCATOR_MAX_ALIGNMENT ||
      (request.alignment & (request.alignment - 1)) != 0) {
    return {};
  }
  request.alignment = std::max<size_t>(request.alignment, ALLOCATOR_MIN_ALIGNMENT);
  const uintptr_t cached =
      request.zeroed ? 0 : arena->try_allocate(request.size, request.alignment, request.client);
  if (cached != 0) return {true, as_pointer(cached)};
  return answer(*arena, request.client, [&] { return arena->allocate(request); });
}

bool serve_free(Client client, void* block) noexcept {
  const Span* span = AddressMap::find(as_address(block));
  if (span == nullptr) return false;
  if (locks_held != 0) {
    defer_free(block);
  } else {
    const KeptErrno kept;
    Arena::free(*span, as_address(block), client);
  }
  return true;
}

}  // namespace allocator::core

allocator_status allocator_private_attach_malloc(void) {
  return allocator::core::guarded(allocator::core::attach_malloc);
}

int allocator_private_is_preloaded(void) {
  return dlsym(RTLD_DEFAULT, allocator::preload::kDescribeFunction) != nullptr;
}
