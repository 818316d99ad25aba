// Arrow's system memory pool. It takes each buffer from posix_memalign and frees it in the same
// library, so redirecting those two calls there is safe in a running process. Arrow keeps its own
// statistics, and we depend on none of its C++ layouts.
#include <dlfcn.h>

#include <cerrno>
#include <cstdlib>

#include "abi/barrier.hpp"
#include "hooks/hooks.h"
#include "hooks/loaded_library.hpp"
#include "hooks/malloc.hpp"

namespace allocator::core {
namespace {

const Client kArrow = client_named("arrow");

/// Every pool asks for this much. Code that is linked into libarrow asks for less, and might hand
/// its memory to another library to free.
constexpr size_t kPoolAlignment = 64;

int allocate_for_arrow(void** block, size_t alignment, size_t size) {
  const Request request{size,  alignment,          kArrow, ALLOCATOR_STREAM_DEFAULT,
                        false, HugePages::recycled};
  const preload::Answer answer = size >= preload::kSmallestServed && alignment >= kPoolAlignment
                                     ? serve_malloc(request)
                                     : preload::Answer{};
  if (!answer.is_served) return posix_memalign(block, alignment, size);
  if (answer.block == nullptr) return ENOMEM;
  *block = answer.block;
  return 0;
}

void free_for_arrow(void* block) {
  if (!serve_free(kArrow, block)) std::free(block);
}

}  // namespace
}  // namespace allocator::core

allocator_status allocator_private_attach_arrow(const char* path) {
  using namespace allocator::core;
  return guarded([&] {
    const LoadedLibrary library(dlopen(path, RTLD_NOW | RTLD_NOLOAD));
    // Frees come first, so that no block of ours can reach the system's.
    library.redirect_import("free", reinterpret_cast<void*>(free_for_arrow));
    library.redirect_import("posix_memalign", reinterpret_cast<void*>(allocate_for_arrow));
  });
}
