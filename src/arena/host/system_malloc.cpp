#include "arena/host/system_malloc.hpp"

#include <malloc.h>

#include <cstdlib>

#include "arena/host/density.hpp"

namespace allocator::core {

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
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace allocator::core
