#pragma once

#include <cstdlib>  // defines __GLIBC__

#define ALLOCATOR_LIKELY(condition) __builtin_expect(static_cast<bool>(condition), true)
#define ALLOCATOR_UNLIKELY(condition) __builtin_expect(static_cast<bool>(condition), false)
#define ALLOCATOR_INLINE [[gnu::always_inline]] inline

// This model reads a variable with one load in place of a call. It puts all the library's
// thread-local data in the loader's small static reserve, so that data must stay a few words. musl
// has no such reserve.
#ifdef __GLIBC__
#define ALLOCATOR_FAST_TLS __attribute__((tls_model("initial-exec"))) thread_local
#else
#define ALLOCATOR_FAST_TLS thread_local
#endif
