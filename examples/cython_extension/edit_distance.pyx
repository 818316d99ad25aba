"""A Cython extension that takes its work space from one of the caller's arenas."""

from libc.stdint cimport uintptr_t

from allocator.capi cimport (ALLOCATOR_STREAM_DEFAULT, allocator_allocate, allocator_arena,
                             allocator_free, check)

import allocator


def edit_distance(str a, str b, arena=None):
    arena = allocator.default_arena() if arena is None else arena
    cdef allocator_arena* handle = <allocator_arena*><uintptr_t>arena.handle
    cdef void* block = NULL
    # A refusal raises allocator.OutOfMemoryError.
    check(allocator_allocate(
        handle, (len(b) + 1) * sizeof(Py_ssize_t), 0, ALLOCATOR_STREAM_DEFAULT, &block))
    try:
        return fill_rows(a, b, <Py_ssize_t*>block)
    finally:
        allocator_free(handle, block, ALLOCATOR_STREAM_DEFAULT)


cdef Py_ssize_t fill_rows(str a, str b, Py_ssize_t* row):
    cdef Py_ssize_t i, j, diagonal
    for j in range(len(b) + 1):
        row[j] = j
    for i in range(len(a)):
        diagonal, row[0] = row[0], i + 1
        for j in range(len(b)):
            diagonal, row[j + 1] = row[j + 1], min(
                row[j] + 1, row[j + 1] + 1, diagonal + (a[i] != b[j]))
    return row[len(b)]
