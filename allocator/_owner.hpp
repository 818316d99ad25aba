// What keeps a buffer's memory alive. It is counted in C++, so that a consumer may let go on any
// thread, without the GIL, and after the interpreter has gone.
#pragma once

#include <memory>

#include "allocator/allocator.h"

using Owner = std::shared_ptr<void>;

// Both free what they were given if they throw.

inline Owner own_block(allocator_arena* arena, void* block, allocator_stream stream) {
  allocator_arena_retain(arena);
  return Owner(block, [arena, stream](void* owned) {
    allocator_free(arena, owned, stream);
    allocator_arena_release(arena);
  });
}

template <typename ManagedTensor>
Owner own_tensor(ManagedTensor* tensor) {
  return Owner(tensor, [](ManagedTensor* owned) {
    if (owned->deleter != nullptr) owned->deleter(owned);
  });
}
