#pragma once

#include <cstdlib>
#include <new>

namespace allocator::core {

/// Gives memory that starts on a cache line, for std::free(). C++'s aligned `new` would call
/// aligned_alloc. Some preloaded builds of jemalloc lack that, and crash when they get glibc's
/// block.
inline void* allocate_cache_aligned(size_t size) {
  void* memory;
  if (posix_memalign(&memory, 64, size) != 0) throw std::bad_alloc();
  return memory;
}

/// A base for classes that are aligned to a cache line, and made with `new`.
struct CacheAligned {
  static void* operator new(size_t size) { return allocate_cache_aligned(size); }
  static void operator delete(void* memory) noexcept { std::free(memory); }
};

}  // namespace allocator::core
