"""What the system sees of the arena, and the arena on systems that offer less."""

import pytest
from markers import full
from support import (
    GiB,
    KiB,
    MiB,
    eventually,
    fill,
    in_fresh_process,
    is_filled,
    proc_bytes,
    python,
    rss,
)


@pytest.mark.parametrize("size", [KiB, 100 * KiB, 16 * MiB])
@in_fresh_process
def test_idle_memory_goes_back_with_no_further_call(size):
    import os

    from allocator import Arena

    arena, threads = Arena(idle_delay=0.2), len(os.listdir("/proc/self/task"))  # noqa: PTH208
    blocks = [fill(arena.allocate(size), 1) for _ in range(64 * MiB // size)]
    full = rss()
    del blocks
    eventually(lambda: rss() < full - 60 * MiB)
    eventually(lambda: len(os.listdir("/proc/self/task")) == threads)  # noqa: PTH208
    assert arena.stats().reserved_bytes == 0


@in_fresh_process
def test_without_a_delay_memory_stays_until_one_is_set():
    import time

    from allocator import Arena

    arena = Arena(idle_delay=None)
    fill(arena.allocate("64MiB"), 1).close()
    time.sleep(0.3)
    assert arena.stats().reserved_bytes == 64 * MiB
    arena.idle_delay = 0
    eventually(lambda: arena.stats().reserved_bytes == 0)


@pytest.mark.parametrize("maker", ["zeros", "empty"])
@in_fresh_process
def test_untouched_arrays_do_not_become_resident(maker):
    import numpy as np

    import allocator

    allocator.install()
    np.ones(64 * MiB, "u1")
    before = rss()
    array = getattr(np, maker)(4 * GiB, "u1")
    assert allocator.default_arena().stats().live_bytes >= array.nbytes
    assert rss() < before + 16 * MiB
    assert maker == "empty" or not array[: 128 * MiB].any()


@in_fresh_process
def test_a_growing_array_is_not_copied():
    import numpy as np

    import allocator

    allocator.install()
    before, array, obstacles = rss(), np.ones(8 * MiB, "u1"), []
    for size in range(16 * MiB, 257 * MiB, 24 * MiB):
        obstacles.append(np.empty(600 * KiB, "u1"))
        array.resize(size, refcheck=False)
        array[-24 * MiB :] = 1
    assert array.min() == 1
    assert proc_bytes("VmHWM") < before + 300 * MiB


@pytest.mark.parametrize("occasion", ["trim", "idle time", "growth", "limit"])
@pytest.mark.parametrize("size", [200 * KiB, full(588 * KiB), 3 * MiB])
@in_fresh_process
def test_survivors_do_not_keep_the_memory_between_them(size, occasion):
    from allocator import Arena

    arena = Arena(limit="260MiB" if occasion == "limit" else None, idle_delay=None)
    before = rss()
    kept = [fill(arena.allocate(size), 1) for _ in range(240 * MiB // size)][::4]
    if occasion == "trim":
        arena.trim()
    elif occasion == "idle time":
        arena.idle_delay = 0.1
    else:
        kept.append(fill(arena.allocate("160MiB"), 1))
    allowed = arena.stats().live_bytes + 32 * MiB
    eventually(lambda: arena.stats().reserved_bytes < allowed)
    assert rss() < before + allowed + 4 * MiB
    fresh = [fill(arena.allocate(size, zeroed=True), 2) for _ in range(8)]
    assert all(is_filled(block, 1) for block in kept)
    assert all(is_filled(block, 2) for block in fresh)


@in_fresh_process
def test_under_ulimit_v_addresses_are_neither_wasted_nor_hoarded():
    import resource

    from allocator import Arena

    room = proc_bytes("VmSize") + 800 * MiB
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    arena = Arena(idle_delay=None)
    blocks = [arena.allocate("5MiB") for _ in range(150)]
    del blocks
    assert len(bytes(600 * MiB)) == 600 * MiB


@in_fresh_process
def test_a_tiny_program_stays_tiny():
    from allocator import Arena

    before, arena = rss(), Arena()
    blocks = [fill(arena.allocate(size), 1) for size in (100, 20 * KiB, 100 * KiB, 300 * KiB)]
    assert rss() < before + sum(block.nbytes for block in blocks) + MiB


@in_fresh_process
def test_sparse_use_is_cheap_with_huge_pages_off():
    from allocator import Arena

    before, view = rss(), memoryview(Arena(huge_pages=False).allocate("256MiB"))
    view[:: 2 * MiB] = bytes(128)
    assert rss() < before + 16 * MiB


@pytest.mark.parametrize("restriction", ["ulimit -v", "no huge pages"])
@in_fresh_process
def test_restricted_processes_are_served(restriction):
    import ctypes
    import random
    import resource

    if restriction == "ulimit -v":
        room = proc_bytes("VmSize") + 400 * MiB
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
    else:
        assert ctypes.CDLL(None).prctl(41, 1, 0, 0, 0) == 0  # PR_SET_THP_DISABLE
    import allocator

    arena, live, choose = allocator.Arena(), {}, random.Random(1).randrange
    for step in range(1500):
        slot = choose(24)
        if slot in live:
            assert is_filled(*live.pop(slot))
        live[slot] = fill(arena.allocate(choose(1 << choose(24))), step % 256), step % 256
    live.clear()
    if restriction == "ulimit -v":
        with pytest.raises(allocator.OutOfMemoryError, match="the system refused"):
            arena.allocate("1GiB")
    assert fill(arena.allocate("200MiB"), 1).nbytes == 200 * MiB


@in_fresh_process
def test_a_fork_has_no_thread_of_ours_and_each_side_keeps_its_bytes():
    import os

    from allocator import Arena

    arena = Arena()
    shared = fill(arena.allocate("16MiB"), 1)
    fill(arena.allocate("16MiB"), 2).close()
    assert len(os.listdir("/proc/self/task")) == 2  # noqa: PTH208
    if (child := os.fork()) == 0:
        intact = is_filled(shared, 1)
        shared.close()
        os._exit(not (intact and is_filled(fill(arena.allocate("32MiB"), 3), 3)))
    assert len(os.listdir("/proc/self/task")) == 1  # noqa: PTH208
    assert os.waitpid(child, 0)[1] == 0
    assert is_filled(shared, 1)


def test_exit_is_quiet_with_everything_alive_in_a_cycle():
    """As in vllm-project/vllm#46050, where the allocator went before its last caller."""
    result = python("""
        import threading, allocator, numpy as np, torch
        allocator.install()
        arena = allocator.Arena()
        with allocator.using(arena):
            cycle = [arena, np.ones(1 << 20), torch.ones(1 << 20), arena.allocate(100)]
        cycle += [cycle, np.ones(10), torch.ones(10), torch.from_dlpack(arena.allocate(8))]
        def churn():
            while True:
                np.ones(100_000)
        threading.Thread(target=churn, daemon=True).start()
    """)
    assert result.stderr == ""
