#include "arena/host/system_malloc.hpp"

#include <malloc.h>

#include <cstdlib>

#include "arena/host/density.hpp"

extern "C" {
[[gnu::weak, gnu::visibility("default")]] void MallocExtension_ReleaseFreeMemory();
[[gnu::weak, gnu::visibility("default")]] void mi_collect(bool force);
}

namespace allocator::core {
namespace {

void trim_every_malloc() {
  // These two exist if tcmalloc or mimalloc is preloaded. jemalloc releases its memory by itself.
  if (MallocExtension_ReleaseFreeMemory != nullptr) MallocExtension_ReleaseFreeMemory();
  if (mi_collect != nullptr) mi_collect(true);
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace

void SystemMalloc::note_free(size_t size) noexcept {
  if (size < next_shown_size_ || size >= kAlwaysFresh) return;
  next_shown_size_ = size + size / 8;
  // The block is never touched. The pointer is volatile, or the compiler would drop both calls.
  void* volatile block = std::malloc(size);
  std::free(block);
}

void SystemMalloc::note_growth(size_t reserved_bytes) noexcept {
  constexpr size_t kLeastStep = 16 * MiB;
  if (reserved_bytes < next_trim_at_ + kLeastStep) return;
  next_trim_at_ = reserved_bytes + reserved_bytes / 8;
  trim_every_malloc();
}

}  // namespace allocator::core
