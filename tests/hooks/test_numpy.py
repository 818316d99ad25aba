import ctypes
import tracemalloc

import numpy as np
import pytest
from support import MiB, in_fresh_process

import allocator


@in_fresh_process
def test_arrays_cross_install_and_uninstall():
    import numpy as np

    import allocator

    older = np.arange(100_000)
    allocator.install()
    newer = np.arange(100_000)
    older.resize(900_000, refcheck=False)
    allocator.uninstall()
    newer.resize(900_000, refcheck=False)
    assert np.array_equal(older, newer)
    del older, newer
    stats = allocator.default_arena().stats()
    assert (stats.live_bytes, stats.faults) == (0, 0)


@pytest.mark.parametrize("size", [1, 100, 20_000, 600_000, 5 * MiB, 40 * MiB])
def test_zeros_are_zero_on_used_memory(arena, size):
    with allocator.using(arena):
        for _ in range(3):
            array = np.zeros(size, "u1")
            assert array.ctypes.data % 64 == 0
            assert not array.any()
            array[:] = 255
            del array


def test_the_arena_goes_by_its_own_record_of_a_size(arena):
    """As in numpy/numpy#19663, where an empty array was freed with another size."""
    api = ctypes.PyDLL(None)
    api.PyCapsule_GetPointer.restype = ctypes.POINTER(ctypes.c_void_p)
    core = np.core if np.__version__.startswith("1.") else np._core
    table = api.PyCapsule_GetPointer(ctypes.py_object(core._multiarray_umath._ARRAY_API), None)
    with allocator.using(arena):
        assert np.empty((2, 0, 2)).shape == (2, 0, 2)
        capsule = ctypes.py_object.from_address(table[306])
        context, malloc, _, _, free = api.PyCapsule_GetPointer(capsule, b"mem_handler")[16:21]
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        block = ctypes.CFUNCTYPE(pointer, pointer, size)(malloc)(context, 1000)
        assert arena.stats().live_bytes == 1000
        ctypes.CFUNCTYPE(None, pointer, pointer, size)(free)(context, block, 1)
    assert (arena.stats().live_bytes, arena.stats().allocations, arena.stats().frees) == (0, 2, 2)


def test_a_refused_resize_keeps_the_array():
    with allocator.using(allocator.Arena(limit="16MiB")):
        array = np.full(MiB, 7, "u1")
        with pytest.raises(MemoryError) as caught:
            array.resize(32 * MiB, refcheck=False)
    assert allocator.is_out_of_memory(caught.value)
    assert (array.size, array.min(), array.max()) == (MiB, 7, 7)


def test_tracemalloc_still_sees_arrays(installed):
    tracemalloc.start()
    try:
        np.empty(8 * MiB, "u1")
        now, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert now < MiB < 8 * MiB <= peak
