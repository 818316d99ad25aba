// An owner keeps a buffer's memory alive. It is counted in C++, so that a consumer may drop it on
// any thread, without the GIL, and after the interpreter has gone.
#pragma once

#include <Python.h>

#include <memory>

#include "allocator/allocator.h"

using Owner = std::shared_ptr<void>;

// Both functions free what they were given if they throw.

inline Owner own_block(allocator_arena* arena, void* block) {
  allocator_arena_retain(arena);
  return Owner(block, [arena](void* owned) {
    // The last free ends a GPU's arena, which then waits for work that may need the GIL.
    const bool yields =
        allocator_arena_device(arena) != ALLOCATOR_CPU && Py_IsInitialized() && PyGILState_Check();
    PyThreadState* const thread = yields ? PyEval_SaveThread() : nullptr;
    allocator_free(arena, owned, ALLOCATOR_STREAM_OWN);
    allocator_arena_release(arena);
    if (thread != nullptr) PyEval_RestoreThread(thread);
  });
}

template <typename ManagedTensor>
Owner own_tensor(ManagedTensor* tensor) {
  return Owner(tensor, [](ManagedTensor* owned) {
    if (owned->deleter != nullptr) owned->deleter(owned);
  });
}
