"""The arena beside a library that wraps the system's memory calls, as MPI and UCX do."""

import ctypes

import pytest
from support import TESTS, KiB, MiB, fill, in_fresh_process, is_filled, run


@pytest.fixture(scope="module")
def wrappers(tmp_path_factory):
    library = tmp_path_factory.mktemp("wrappers") / "registration_cache.so"
    run("cc", "-shared", "-fPIC", "-O1", TESTS / "host/registration_cache.c", "-ldl", "-o", library)
    return library


@pytest.fixture(autouse=True)
def preloaded(wrappers, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", str(wrappers))


@in_fresh_process
def test_a_wrapper_that_loses_the_target_of_mremap_changes_no_live_block():
    import random

    import allocator

    arena, choose = allocator.Arena(), random.Random(0).randrange
    kept = fill(arena.allocate(8 * MiB, alignment=2 * MiB), 255)
    stray_target = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "stray_target")
    stray_target.value = kept.ptr + 2 * MiB
    blocks = {}
    for step in range(100):
        blocks[choose(8)] = fill(arena.allocate(choose(2, 16) * MiB), step), step
    assert arena.stats().moved_bytes > 0
    assert is_filled(kept, 255)
    assert all(is_filled(*block) for block in blocks.values())


@in_fresh_process
def test_no_page_is_moved_or_released_behind_a_registration_cache():
    import random

    import numpy as np

    import allocator

    cache, arena = ctypes.CDLL(None), allocator.Arena(idle_delay=None)
    cache.register_block.argtypes = ctypes.c_void_p, ctypes.c_size_t
    choose, arrays, most_entries = random.Random(0).randrange, {}, 0
    with allocator.using(arena):
        for step in range(200):
            key, size = choose(8), choose(1, 48) * 300 * KiB
            if step % 3 == 0 and key in arrays:
                # An array that grows is moved page by page, onto pages that may be idle.
                arrays[key].resize(arrays[key].size + size, refcheck=False)
            else:
                arrays[key] = np.ones(size, np.uint8)
            cache.register_block(arrays[key].ctypes.data, arrays[key].size)
            if step % 50 == 49:
                arena.trim()
            assert cache.count_stale_entries() == 0
            most_entries = max(most_entries, cache.count_entries())
    stats = arena.stats()
    assert min(stats.moved_bytes, stats.released_bytes, most_entries) > 0
