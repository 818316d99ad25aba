"""CuPy: device and pinned memory, in its CUDA and ROCm builds."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from allocator.hooks import _native

OLDEST, NEWEST = (13, 0), (14, 99)


class _Pinned(NamedTuple):
    """What a PinnedMemoryPointer needs of its memory."""

    ptr: int
    size: int
    buffer: object


def attach(cupy: ModuleType) -> None:
    from allocator._arena import default_arena
    from allocator.hooks._native_gpu import allocate_for

    cuda = cupy.cuda
    vendor = "rocm" if cuda.runtime.is_hip else "cuda"
    previous = cuda.get_allocator()
    previous_pinned = cupy.get_default_pinned_memory_pool().malloc

    def allocate(size: int) -> Any:
        index = cuda.runtime.getDevice()
        stream = cuda.get_current_stream()
        buffer = allocate_for("cupy", default_arena(f"{vendor}:{index}"), size, stream)
        return cuda.MemoryPointer(cuda.UnownedMemory(buffer.ptr, size, buffer, index), 0)

    def allocate_pinned(size: int) -> Any:
        arena = default_arena(f"{vendor}_pinned:{cuda.runtime.getDevice()}")
        buffer = allocate_for("cupy", arena, size, cuda.get_current_stream())
        return cuda.PinnedMemoryPointer(_Pinned(buffer.ptr, size, buffer), 0)

    def while_installed(
        ours: Callable[[int], Any], theirs: Callable[[int], Any]
    ) -> Callable[[int], Any]:
        return lambda size: (ours if size and _native.is_routed("cupy") else theirs)(size)

    cuda.set_allocator(while_installed(allocate, previous))
    cuda.set_pinned_memory_allocator(while_installed(allocate_pinned, previous_pinned))
