"""Neither idle pages nor a few survivors add to the peak of the process."""

import pytest
from support import KiB, MiB, fill, in_fresh_process, is_filled, proc_bytes, python, rss

from allocator import Arena


@pytest.mark.parametrize("size", [4 * KiB, 300 * KiB, 16 * MiB])
@in_fresh_process
def test_idle_pages_go_back_as_the_rest_of_the_process_grows(size):
    import mmap
    import time

    from allocator import Arena

    arena, before = Arena(idle_delay=3600), rss()
    for _ in range(3):
        blocks = [fill(arena.allocate(size), 1) for _ in range(192 * MiB // size)]
        del blocks
    assert arena.stats().reserved_bytes > 160 * MiB
    with mmap.mmap(-1, 192 * MiB, mmap.MAP_PRIVATE) as other:
        for _ in range(192):
            other.write(bytes(MiB))
            # The pause lets the purge thread run even on a machine that is overloaded.
            time.sleep(0.002)
    assert proc_bytes("VmHWM") < before + 1.1 * 192 * MiB + 32 * MiB


@in_fresh_process
def test_idle_pages_stay_while_the_process_does_not_grow():
    import time

    from allocator import Arena

    arena, released = Arena(idle_delay=3600), []
    for _ in range(6):
        fill(arena.allocate(64 * MiB), 1).close()
        time.sleep(0.05)
        released.append(arena.stats().released_bytes)
    assert released[-1] == released[2]


@in_fresh_process
def test_memory_that_malloc_has_freed_makes_way_for_arrays():
    import numpy as np

    import allocator

    allocator.install()
    before = rss()
    objects = [bytes([1]) * 2000 for _ in range(60_000)]
    # The last object keeps glibc from shortening its heap.
    del objects[:-1]
    arrays = [np.ones(MiB, np.uint8) for _ in range(120)]
    assert rss() < before + len(arrays) * MiB + 24 * MiB


@pytest.mark.parametrize("occasion", ["trim", "growth", "limit"])
@pytest.mark.parametrize("size", [200, 1100, 5000, 20 * KiB])
def test_small_survivors_do_not_keep_their_slabs(size, occasion):
    arena = Arena(limit="56MiB" if occasion == "limit" else None, idle_delay=None)
    step = 64 * KiB // size
    kept = [fill(arena.allocate(size), 1) for _ in range(32 * MiB // size)][:: step + 1]
    if occasion == "trim":
        arena.trim()
    else:
        others = [fill(arena.allocate(8 * KiB), 2) for _ in range(40 * MiB // (8 * KiB))]
        assert all(is_filled(block, 2) for block in others)
    stats = arena.stats()
    assert stats.reserved_bytes < stats.live_bytes + len(kept) * 8 * KiB + 4 * MiB
    others = None
    again = [fill(arena.allocate(size), 3) for _ in range(24 * MiB // size)]
    assert all(is_filled(block, 1) for block in kept)
    assert all(is_filled(block, 3) for block in again)
    assert arena.stats().peak_reserved_bytes <= 56 * MiB


@pytest.mark.parametrize("first", [1, 250 * MiB])
def test_an_array_grows_as_far_under_ulimit_v_as_without_us(first):
    code = """
        import resource, sys, time, numpy as np, allocator
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (400 << 20),) * 2)
        if sys.argv[1] == "ours":
            allocator.install(idle_delay=0.01)
        [np.ones(size, np.uint8) for size in (100, 5000, 2 << 20) for _ in range(3)]
        time.sleep(0.1)
        array = np.ones(int(sys.argv[2]), np.uint8)
        try:
            while True:
                array.resize(array.size + (5 << 20), refcheck=False)
                array[-1] = 1
        except MemoryError:
            assert array[0] == array[-1] == 1
        assert sys.argv[1] == "plain" or allocator.default_arena().stats().live_bytes >= array.size
        print(array.size)
    """
    plain, ours = (int(python(code, name, first).stdout) for name in ("plain", "ours"))
    assert ours >= max(plain - 25 * MiB, 350 * MiB)


def test_code_that_uses_malloc_takes_no_more_faults_beside_hooked_numpy():
    code = """
        import ctypes, resource, sys, numpy as np, allocator
        if sys.argv[1] == "ours":
            allocator.install()
        libc = ctypes.CDLL(None)
        libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
        for step in range(30):
            if step == 5:
                start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            np.ones(2_000_000).sum()
            for block in [ctypes.memset(libc.malloc(2 << 20), 1, 2 << 20) for _ in range(4)]:
                libc.free(block)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start)
    """
    plain, ours = (int(python(code, name).stdout) for name in ("plain", "ours"))
    assert ours <= plain + 2000


@in_fresh_process
def test_watching_the_process_takes_no_descriptor_that_the_program_expects():
    import os
    import time

    from allocator import Arena

    arena, end = Arena(), time.monotonic() + 1
    fill(arena.allocate(8 * MiB), 1).close()
    os.close(lowest := os.dup(0))
    while time.monotonic() < end:
        # The page faults make the purge thread read the size of the process.
        fill(arena.allocate(64 * KiB), 1), bytearray(MiB) * 40
        for _ in range(1000):
            os.close(descriptor := os.dup(0))
            assert descriptor == lowest
