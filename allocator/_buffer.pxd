cimport cython

from allocator._memory cimport Memory, Owner
from allocator.capi cimport allocator_arena, allocator_stream


@cython.final
cdef class Buffer:
    cdef Memory memory
    cdef Owner held_until_dropped
    cdef bint is_open
    cdef readonly Py_ssize_t nbytes
    # None for plain bytes, which keeps allocation cheap.
    cdef object typed_layout
    cdef object __weakref__

    cdef object layout(self)
    cdef Memory* open_memory(self) except NULL
    cdef Buffer copy(self)


cdef Buffer allocate_buffer(
    allocator_arena* arena, size_t size, size_t alignment, allocator_stream stream, bint zeroed)
