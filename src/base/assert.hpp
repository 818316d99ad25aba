// Checks of the core's own invariants, at two levels. A release build has neither.
#pragma once

#ifndef ALLOCATOR_ASSERT_LEVEL
#define ALLOCATOR_ASSERT_LEVEL 0
#endif

namespace allocator::core {

[[noreturn]] void fail_assertion(const char* condition, const char* file, int line) noexcept;

}  // namespace allocator::core

// The condition is compiled at every level, so that it cannot go out of date.
#define ALLOCATOR_ASSERT_AT(level, condition)      \
  ((level) > ALLOCATOR_ASSERT_LEVEL || (condition) \
       ? void()                                    \
       : ::allocator::core::fail_assertion(#condition, __FILE__, __LINE__))

/// Level 1 is for conditions that take constant time.
#define ALLOCATOR_ASSERT(condition) ALLOCATOR_ASSERT_AT(1, condition)
/// Level 2 is for conditions that walk a whole structure.
#define ALLOCATOR_ASSERT_EXPENSIVE(condition) ALLOCATOR_ASSERT_AT(2, condition)
