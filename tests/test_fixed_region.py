import mmap

import numpy as np
import pytest
from support import KiB, MiB, fill

import allocator
from allocator import Arena, OutOfMemoryError, testing


@pytest.mark.parametrize("size", [64, 4 * KiB, MiB])
def test_all_of_a_scratchpad_can_be_allocated_and_none_is_touched(size):
    memory = mmap.mmap(-1, MiB)
    memory[:] = b"\xa5" * MiB
    arena = Arena.over(memory)
    for _ in range(2):
        blocks = [arena.allocate(size) for _ in range(MiB // size)]
        with pytest.raises(OutOfMemoryError, match="1 MiB live, 1 MiB reserved"):
            arena.allocate(1)
        assert sorted(block.ptr - blocks[0].ptr for block in blocks) == list(range(0, MiB, size))
        del blocks
    assert (arena.trim(), set(memory[:])) == (0, {0xA5})


def test_the_region_is_kept_until_the_last_block_goes(arena):
    with fill(arena.allocate(MiB), 1) as region:
        block = Arena.over(region).allocate(100, zeroed=True)
    assert (arena.stats().live_bytes, bytes(block)) == (MiB, bytes(100))
    block.close()
    assert (arena.stats().live_bytes, arena.stats().faults) == (0, 0)


@pytest.mark.parametrize("memory", [np.empty(8, "u1"), np.empty(4096, "u1")[::2], bytes(4096)])
def test_an_unfit_region_is_refused(memory):
    with pytest.raises(ValueError, match=r"no room|writable, contiguous"):
        Arena.over(memory)


def test_frameworks_are_not_sent_to_a_region():
    with (
        pytest.raises(ValueError, match="fixed region"),
        allocator.using(Arena.over(bytearray(MiB))),
    ):
        pass


def test_a_region_of_device_memory_keeps_stream_order():
    with testing.simulate("cuda") as gpu:
        arena = Arena.over(Arena("cuda").allocate(MiB))
        for byte, stream in enumerate([gpu.stream(), gpu.stream(), None] * 2):
            with arena.allocate(MiB, stream=stream) as buffer:
                gpu.fill(buffer, byte, stream)
                gpu.expect(buffer, byte, stream)
        del arena
        assert (gpu.hazards, gpu.used_bytes()) == ([], 0)
