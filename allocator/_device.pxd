cimport cython

from allocator.capi cimport allocator_device


@cython.final
cdef class Device:
    cdef allocator_device value


cdef Device wrap_device(allocator_device value)
cdef Device as_device(device)
cdef bint is_on_host(allocator_device device) noexcept
cdef allocator_device gpu_of(allocator_device device) noexcept
