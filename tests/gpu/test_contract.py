"""What every arena promises, whatever its memory. `make test-gpu` runs this on hardware."""

import ctypes
import itertools
import random

import numpy as np
import pytest
from support import MiB, library

import allocator
from allocator import Arena, MisuseError, OutOfMemoryError

KINDS = {
    "cpu": ("cpu", {}),
    "mapped": ("{}:0", {"virtual_memory": True}),
    "unmapped": ("{}:0", {"virtual_memory": False}),
    "pinned": ("{}_pinned:0", {}),
}


def arena_of(kind, vendor, **options):
    name, own = KINDS[kind]
    return Arena(name.format(vendor), **own, **options)


@pytest.fixture(params=KINDS)
def make(request, vendor):
    return lambda **options: arena_of(request.param, vendor, **options)


def pattern(size, seed):
    return np.resize(np.arange(seed, seed + 251).astype("u1"), size)


def written(buffer, seed):
    allocator.copy(buffer, pattern(buffer.nbytes, seed))
    return buffer


def read(buffer):
    allocator.copy(array := np.empty(buffer.nbytes, "u1"), buffer)
    return array


def holds(buffer, seed):
    return np.array_equal(read(buffer), pattern(buffer.nbytes, seed))


def test_blocks_are_aligned_apart_and_counted(make):
    arena, draw, live = make(limit="48MiB"), random.Random(0), {}
    for step in range(150):
        if (slot := draw.randrange(12)) in live:
            assert holds(*live.pop(slot))
        size, alignment = draw.randrange(1 << draw.randrange(22)), 1 << draw.randrange(22)
        live[slot] = written(arena.allocate(size, alignment), step), step
        assert live[slot][0].ptr % max(alignment, 64) == 0
        stats = arena.stats()
        assert sum(buffer.nbytes for buffer, _ in live.values()) == stats.live_bytes
        assert stats.live_bytes <= stats.reserved_bytes <= 48 * MiB
    live.clear()
    assert arena.stats().reserved_bytes == arena.trim() > 0 == arena.stats().reserved_bytes


def test_zeroed_blocks_are_zero_on_used_memory(make):
    arena = make()
    written(arena.allocate(3 * MiB), 1).close()
    assert not read(arena.allocate(3 * MiB, zeroed=True)).any()


def test_all_that_is_idle_is_reclaimed_before_a_refusal(make):
    arena = make(limit="16MiB")
    blocks = [written(arena.allocate(size), 1) for size in (100, MiB, 3 * MiB, 5 * MiB)]
    with pytest.raises(
        OutOfMemoryError, match=r"cannot allocate 16 MiB: 9 MiB live, .* limit 16 MiB"
    ):
        arena.allocate("16MiB")
    assert all(holds(block, 1) for block in blocks)
    del blocks
    assert holds(written(arena.allocate("16MiB"), 2), 2)


def test_the_limit_can_be_lowered_to_what_is_live(make):
    arena = make()
    kept = written(arena.allocate("4MiB"), 3)
    written(arena.allocate("20MiB"), 4).close()
    arena.limit = "4MiB"
    with pytest.raises(OutOfMemoryError, match="cannot lower"):
        arena.limit = "2MiB"
    assert holds(kept, 3)


def test_absurd_and_empty_sizes(make):
    arena = make()
    with pytest.raises(OutOfMemoryError):
        arena.allocate(2**46)
    empty = arena.allocate(0).view("float32", (1, 8, 0, 64))
    allocator.copy(empty, b"")
    empty.record_stream(None)
    assert allocator.from_dlpack(empty).shape == (1, 8, 0, 64)
    assert (arena.stats().reserved_bytes, arena.stats().allocations) == (0, 0)


def test_a_buffer_outlives_its_arena(make):
    assert holds(written(make().allocate(MiB), 5), 5)


def test_reallocation_keeps_the_bytes(make):
    arena, core = make(), library()
    handle, block = ctypes.c_void_p(arena.handle), ctypes.c_void_p()
    device, data = core.allocator_arena_device(handle), pattern(1000, 6)
    address = ctypes.c_void_p(data.ctypes.data)
    for size in (1000, 5 * MiB, 2000):
        assert core.allocator_reallocate(handle, size, 0, None, ctypes.byref(block)) == 0
        if size == 1000:
            assert core.allocator_copy(device, block, 0, address, 1000, None) == 0
    data[:] = 0
    assert core.allocator_copy(0, address, device, block, 1000, None) == 0
    assert np.array_equal(data, pattern(1000, 6))
    assert arena.stats().live_bytes == 2000
    for _ in range(2):
        core.allocator_free(handle, block, None)
    with pytest.raises(MisuseError, match="double free"):
        arena.check()


@pytest.mark.parametrize(("source", "destination"), list(itertools.product(KINDS, repeat=2)))
def test_copies_between_every_pair_of_kinds(vendor, source, destination):
    size = 2 * MiB + 12345
    with written(arena_of(source, vendor).allocate(size), 8) as origin:
        target = arena_of(destination, vendor).allocate(size + 1, zeroed=True)
        allocator.copy(target.view("uint8", offset=1), origin)
    assert np.array_equal(read(target), np.insert(pattern(size, 8), 0, 0))
