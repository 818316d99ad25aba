// Tells AddressSanitizer which bytes nobody may touch. Its functions are found at run time, so a
// sanitized program is checked with a plain build of this library too.
#pragma once

#include <cstddef>

#include "base/size.hpp"

extern "C" {
[[gnu::weak, gnu::visibility("default")]] void __asan_poison_memory_region(const volatile void*,
                                                                           size_t);
[[gnu::weak, gnu::visibility("default")]] void __asan_unpoison_memory_region(const volatile void*,
                                                                             size_t);
[[gnu::weak, gnu::visibility("default")]] void __tsan_acquire(void*);
[[gnu::weak, gnu::visibility("default")]] void __lsan_register_root_region(const void*, size_t);
[[gnu::weak, gnu::visibility("default")]] void __lsan_unregister_root_region(const void*, size_t);
}

#ifdef __has_feature
#define ALLOCATOR_HAS_FEATURE(name) __has_feature(name)
#else
#define ALLOCATOR_HAS_FEATURE(name) 0
#endif

namespace allocator::core::asan {

#if defined(__SANITIZE_ADDRESS__) || ALLOCATOR_HAS_FEATURE(address_sanitizer)
constexpr bool kIsCompiledIn = true;
#else
constexpr bool kIsCompiledIn = false;
#endif

inline bool is_running() noexcept { return __asan_poison_memory_region != nullptr; }

/// Rounds the end up to eight bytes, because ASan cannot forbid only the start of such a group.
inline void poison(Interval addresses) noexcept {
  if (!is_running()) return;
  __asan_poison_memory_region(as_pointer(addresses.begin),
                              align_up(addresses.end, 8) - addresses.begin);
}

inline void unpoison(Interval addresses) noexcept {
  if (is_running()) __asan_unpoison_memory_region(as_pointer(addresses.begin), addresses.size());
}

/// Has LeakSanitizer scan these addresses. Otherwise it would report an object as leaked if the
/// only pointer to it is in a block.
inline void search_for_pointers(Interval addresses, bool enabled) noexcept {
  const auto call = enabled ? __lsan_register_root_region : __lsan_unregister_root_region;
  if (call != nullptr) call(as_pointer(addresses.begin), addresses.size());
}

}  // namespace allocator::core::asan

namespace allocator::core {

inline bool is_any_sanitizer_running() noexcept {
  return asan::is_running() || __tsan_acquire != nullptr;
}

}  // namespace allocator::core
