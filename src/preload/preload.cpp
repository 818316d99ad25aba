// malloc and its relatives. C++'s operator new calls these, so it needs no function of its own.
#include "preload/preload.hpp"

#include <dlfcn.h>
#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "base/compiler.hpp"

using namespace allocator::preload;

namespace {

/// The malloc that the process would have without us: the C library's, or another preloaded one.
struct {
  decltype(&::malloc) malloc;
  decltype(&::calloc) calloc;
  decltype(&::realloc) realloc;
  decltype(&::posix_memalign) posix_memalign;
  decltype(&::aligned_alloc) aligned_alloc;
  decltype(&::memalign) memalign;
  decltype(&::free) free;
  decltype(&::malloc_usable_size) malloc_usable_size;
} next;

/// Whether next.malloc_usable_size comes from the same library as next.malloc.
bool next_knows_sizes;
std::atomic<bool> is_resolved{false};
std::atomic<const Server*> server{nullptr};

template <typename Function>
void resolve(Function*& function, const char* name) {
  function = reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

/// The first call comes before there is a second thread. Before glibc 2.34 dlsym itself calls
/// calloc, and copes if that fails, so this returns false for a call from within.
[[gnu::noinline]] bool resolve_next() {
  static bool is_resolving = false;
  if (is_resolving) return false;
  is_resolving = true;
  resolve(next.free, "free");
  resolve(next.malloc, "malloc");
  resolve(next.calloc, "calloc");
  resolve(next.realloc, "realloc");
  resolve(next.posix_memalign, "posix_memalign");
  resolve(next.aligned_alloc, "aligned_alloc");
  resolve(next.memalign, "memalign");
  resolve(next.malloc_usable_size, "malloc_usable_size");
  is_resolved.store(true, std::memory_order_release);
  return true;
}

ALLOCATOR_INLINE bool has_next() {
  return ALLOCATOR_LIKELY(is_resolved.load(std::memory_order_acquire)) || resolve_next();
}

ALLOCATOR_INLINE Answer ask(size_t size, size_t alignment, bool zeroed, const void* caller) {
  if (ALLOCATOR_LIKELY(size < kSmallestServed)) return {};
  const Server* current = server.load(std::memory_order_acquire);
  return current != nullptr ? current->allocate(size, alignment, zeroed, caller) : Answer{};
}

/// The server that might own `block`, or null.
ALLOCATOR_INLINE const Server* possible_owner(void* block) {
  return reinterpret_cast<uintptr_t>(block) % kServedAlignment == 0
             ? server.load(std::memory_order_acquire)
             : nullptr;
}

void* block_or_error(Answer answer) {
  if (answer.block == nullptr) errno = ENOMEM;
  return answer.block;
}

/// Moves a block between the two allocators. It leaves `from` alone if `to` is null.
void* copy_and_free(void* to, void* from, size_t size) {
  if (to == nullptr) return nullptr;
  std::memcpy(to, from, size);
  free(from);
  return to;
}

void* reallocate_served(const Server& owner, void* block, size_t old_size, size_t size) {
  if (size == 0) {
    owner.free(block);
    return nullptr;
  }
  // The gap below kSmallestServed keeps a block whose size wavers from being copied to and fro.
  const Answer answer = size >= kSmallestServed / 2 ? owner.reallocate(block, size) : Answer{};
  if (answer.is_served) return block_or_error(answer);
  return copy_and_free(next.malloc(size), block, std::min(old_size, size));
}

void* reallocate(void* block, size_t size, const void* caller) {
  if (!has_next()) return nullptr;
  if (const Server* owner = block != nullptr ? possible_owner(block) : nullptr) {
    if (const size_t old_size = owner->size_of(block))
      return reallocate_served(*owner, block, old_size, size);
  }
  if (ALLOCATOR_LIKELY(size < kSmallestServed) || (block != nullptr && !next_knows_sizes))
    return next.realloc(block, size);
  // A block that has grown large comes over. One that was large already may grow with no copy.
  const size_t old_size = block != nullptr ? next.malloc_usable_size(block) : 0;
  const Answer answer = old_size < 2 * kSmallestServed ? ask(size, 0, false, caller) : Answer{};
  if (!answer.is_served) return next.realloc(block, size);
  if (block == nullptr) return block_or_error(answer);
  return copy_and_free(block_or_error(answer), block, std::min(old_size, size));
}

/// The executable or an earlier library may have a malloc of its own. Comparing addresses would not
/// tell, since an executable may have stubs for ours. So a stand-in server sees where calls go.
bool is_first(void* (*process_malloc)(size_t), void (*process_free)(void*)) {
  constexpr size_t kOddSize = kSmallestServed + 12345;
  alignas(kServedAlignment) static char trial;
  static bool is_freed;
  static constexpr Server kStandIn = {
      [](size_t size, size_t, bool, const void*) { return Answer{size == kOddSize, &trial}; },
      nullptr, [](void* block) { return block == &trial && (is_freed = true); },
      [](void*) { return size_t{0}; }};
  if (server.load() != nullptr) return true;
  server = &kStandIn;
  process_free(process_malloc(kOddSize));
  server = nullptr;
  return is_freed;
}

void attach(const Server* attached) {
  Dl_info first{}, second{};
  next_knows_sizes = dladdr(reinterpret_cast<void*>(next.malloc), &first) != 0 &&
                     dladdr(reinterpret_cast<void*>(next.malloc_usable_size), &second) != 0 &&
                     first.dli_fbase == second.dli_fbase;
  server.store(attached, std::memory_order_release);
}

template <typename Function>
Library::Function describe(const char* name, Function* own, Function* passed_to) {
  return {name, reinterpret_cast<void*>(own), reinterpret_cast<void*>(passed_to)};
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

Library allocator_preload_describe() {
  has_next();
  return {is_first,
          attach,
          {describe("free", free, next.free), describe("realloc", realloc, next.realloc),
           describe("malloc_usable_size", malloc_usable_size, next.malloc_usable_size)}};
}

void* malloc(size_t size) noexcept {
  const Answer answer = ask(size, 0, false, __builtin_return_address(0));
  if (answer.is_served) return block_or_error(answer);
  return has_next() ? next.malloc(size) : nullptr;
}

void* calloc(size_t count, size_t item_size) noexcept {
  size_t size;
  if (!__builtin_mul_overflow(count, item_size, &size)) {
    const Answer answer = ask(size, 0, true, __builtin_return_address(0));
    if (answer.is_served) return block_or_error(answer);
  }
  return has_next() ? next.calloc(count, item_size) : nullptr;
}

void* realloc(void* block, size_t size) noexcept {
  return reallocate(block, size, __builtin_return_address(0));
}

void* reallocarray(void* block, size_t count, size_t item_size) noexcept {
  size_t size;
  if (__builtin_mul_overflow(count, item_size, &size)) return block_or_error({});
  return reallocate(block, size, __builtin_return_address(0));
}

int posix_memalign(void** block, size_t alignment, size_t size) noexcept {
  const Answer answer = alignment >= sizeof(void*)
                            ? ask(size, alignment, false, __builtin_return_address(0))
                            : Answer{};
  if (!answer.is_served) return has_next() ? next.posix_memalign(block, alignment, size) : ENOMEM;
  if (answer.block == nullptr) return ENOMEM;
  *block = answer.block;
  return 0;
}

void* aligned_alloc(size_t alignment, size_t size) noexcept {
  const Answer answer = ask(size, alignment, false, __builtin_return_address(0));
  if (answer.is_served) return block_or_error(answer);
  return has_next() ? next.aligned_alloc(alignment, size) : nullptr;
}

void* memalign(size_t alignment, size_t size) noexcept {
  const Answer answer = ask(size, alignment, false, __builtin_return_address(0));
  if (answer.is_served) return block_or_error(answer);
  return has_next() ? next.memalign(alignment, size) : nullptr;
}

void free(void* block) noexcept {
  if (block == nullptr) return;
  const Server* owner = possible_owner(block);
  if ((owner == nullptr || !owner->free(block)) && has_next()) next.free(block);
}

void free_sized(void* block, size_t) noexcept { free(block); }
void free_aligned_sized(void* block, size_t, size_t) noexcept { free(block); }

size_t malloc_usable_size(void* block) noexcept {
  const Server* owner = block != nullptr ? possible_owner(block) : nullptr;
  if (const size_t size = owner != nullptr ? owner->size_of(block) : 0) return size;
  return has_next() ? next.malloc_usable_size(block) : 0;
}
}
#pragma GCC visibility pop
