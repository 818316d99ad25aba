cimport cython
from libc.stdint cimport uint32_t

from allocator._device cimport Device
from allocator.capi cimport allocator_arena, allocator_arena_options


@cython.final
cdef class Arena:
    cdef allocator_arena* arena
    cdef readonly Device device
    cdef object __weakref__

    cdef allocator_arena_options options(self) except *
    cdef dict usage(self, uint32_t client)
