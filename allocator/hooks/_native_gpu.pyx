"""The core's side of the hooks that deal in buffers and devices."""

from libc.stdint cimport uintptr_t

from allocator cimport _private as core
from allocator._arena cimport Arena
from allocator._buffer cimport allocate_buffer
from allocator._device cimport as_device
from allocator.capi cimport check


def allocate_for(framework, Arena arena not None, size, stream):
    return allocate_buffer(arena.arena, size, 0, stream, False, core.client_number(framework))


def onnxruntime_entry_points(device):
    cdef core.allocator_private_entry_points points
    check(core.allocator_private_onnxruntime_entry_points(as_device(device).value, &points))
    return <uintptr_t>points.allocate, <uintptr_t>points.free, <uintptr_t>points.empty_cache
