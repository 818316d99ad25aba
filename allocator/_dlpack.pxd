from allocator._memory cimport Memory


cdef object to_capsule(const Memory& memory, layout, bint versioned, bint copied)
cdef object from_capsule(capsule, Memory& memory)
