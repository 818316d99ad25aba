"""Memory that is never written stays free, and memory that is filled gets the fast pages."""

import ctypes
import resource

import pytest
from support import KiB, MiB, fill, in_fresh_process, is_filled, library, proc_bytes, python, rss

import allocator
from allocator._device import describe


def page_faults():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def touch(buffer, step=None):
    """Writes the first byte, or one byte in every `step`."""
    view = memoryview(buffer).cast("B")
    view = view[:: step or len(view)]
    view[:] = bytes([1]) * len(view)
    return buffer


@pytest.mark.parametrize("zeroed", [False, True])
@pytest.mark.parametrize("size", [64 * KiB, 700 * KiB, 6 * MiB, 64 * MiB])
def test_blocks_that_are_barely_written_stay_small_round_after_round(arena, size, zeroed):
    before = rss()
    for turn in range(12):
        blocks = [arena.allocate(size, zeroed=zeroed) for _ in range(min(128 * MiB // size, 500))]
        for block in blocks:
            assert not zeroed or memoryview(block)[(turn - 1) * size // 12] == 0
            memoryview(block)[turn * size // 12] = 1
        assert rss() < before + 24 * MiB
        del blocks, block


@pytest.mark.parametrize("size", [200 * KiB, 3 * MiB, 40 * MiB])
def test_a_loop_that_fills_its_blocks_stops_taking_page_faults(arena, size):
    arena.idle_delay, faults = None, []
    for _ in range(6):
        start = page_faults()
        blocks = [fill(arena.allocate(size), 1) for _ in range(80 * MiB // size)]
        faults.append(page_faults() - start)
        huge = proc_bytes("AnonHugePages", "smaps_rollup")
        del blocks
    assert faults[-1] < 200 < faults[0]
    assert huge > 60 * MiB or not describe(arena.device)["huge_pages"]


@pytest.mark.parametrize("size", [MiB, 8 * MiB, 32 * MiB])
def test_a_sparse_block_does_not_take_the_pages_that_a_dense_one_needs_next(arena, size):
    def work():
        return len([fill(arena.allocate(size), 1) for _ in range(64 * MiB // size)])

    for _ in range(4):
        work()
    before, caches = rss(), []
    for _ in range(6):
        caches += [touch(arena.allocate(size)) for _ in range(32 * MiB // size)]
        work()
    assert rss() < before + 16 * MiB


def test_one_line_that_makes_both_kinds_of_large_block_is_found_out(arena):
    before, caches = rss(), []
    for _ in range(16):
        for use in (4 * KiB, 4 * KiB, None):
            block = touch(arena.allocate(32 * MiB), use)
            caches += [block] * (use is None)
            del block
    assert rss() < before + 4 * 32 * MiB


@pytest.mark.parametrize("size", [MiB, 6 * MiB])
def test_a_block_that_grows_gets_no_huge_pages_that_it_has_not_earned(arena, size):
    core, before, stream = library(), rss(), ctypes.c_void_p()
    handle = ctypes.c_void_p(arena.handle)
    for grown in (2 * size, 2 * size, 2 * size, 512 * MiB):
        block = ctypes.c_void_p()
        for new_size, step in (size, 4 * KiB), (grown, 4 * KiB if grown < 512 * MiB else 2 * MiB):
            sizes = ctypes.c_size_t(new_size), ctypes.c_size_t(0)
            assert core.allocator_reallocate(handle, *sizes, stream, ctypes.byref(block)) == 0
            touch((ctypes.c_char * new_size).from_address(block.value), step)
        assert rss() < before + 4 * size + 8 * MiB
        core.allocator_free(handle, block, stream)


@pytest.mark.parametrize("dirty_step", [None, 8 * KiB, 200 * KiB])
def test_recycled_zeros_are_zero_and_reading_them_costs_no_memory(arena, dirty_step):
    size, before = 1500 * KiB + 40, rss()
    for _ in range(4):
        masks = [arena.allocate(size, zeroed=True) for _ in range(40)]
        assert all(is_filled(mask, 0) for mask in masks)
        assert dirty_step == 8 * KiB or rss() < before + 20 * MiB
        for mask in masks:
            touch(mask, dirty_step)
            memoryview(mask)[-1] = 1
        del masks, mask


@pytest.mark.parametrize("setting", ["0", "1"])
def test_numpys_variable_for_huge_pages_is_obeyed(setting):
    code = """
        import allocator, numpy as np
        allocator.install()
        for _ in range(4):
            array = None
            array = np.ones(16 << 20, np.uint8)
        print(*(line.split()[1] for line in open("/proc/self/smaps_rollup") if "AnonHuge" in line))
    """
    huge = int(python(code, env={"NUMPY_MADVISE_HUGEPAGE": setting}).stdout) * KiB
    expected = setting == "1" and describe(allocator.Device("cpu"))["huge_pages"]
    assert (huge >= 8 * MiB) == expected


@in_fresh_process
def test_a_key_value_cache_after_a_warm_up_costs_what_is_written():
    import torch

    import allocator

    allocator.install()
    torch.set_num_threads(1)
    for step in range(6):
        if step == 4:
            before = rss()
            cache = [torch.empty(16, 2048, 64) for _ in range(32)]
            for layer in cache:
                layer[:, :8] = 1
        activations = [torch.ones(16, 2048, 64) for _ in range(8)]
        del activations
    assert rss() < before + 16 * MiB


@pytest.mark.parametrize("huge_pages", ["0", "1"])
def test_a_queue_of_partly_written_zeros_stops_taking_page_faults(huge_pages):
    code = """
        import collections, resource, allocator, numpy as np
        allocator.install()
        queue = collections.deque(maxlen=12)
        for step in range(200):
            if step == 50:
                start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            queue.append(np.zeros(2 << 20, np.uint8))
            queue[-1][: 600_000] = 1
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start)
    """
    assert int(python(code, env={"NUMPY_MADVISE_HUGEPAGE": huge_pages}).stdout) < 3000


def test_many_lines_that_each_keep_one_sparse_block_borrow_little(arena):
    def work():
        return len([fill(arena.allocate(8 * MiB), 1) for _ in range(12)])

    for step in range(4):
        if step == 3:
            before, names = rss(), {"arena": arena, "touch": touch}
            exec("".join(f"a{i} = touch(arena.allocate(12 << 20))\n" for i in range(8)), names)
        work()
    assert rss() < before + 24 * MiB


def test_blocks_that_grow_side_by_side_fault_each_page_in_about_once(arena):
    import numpy as np

    with allocator.using(arena):
        arrays, start = [np.ones(1, np.uint8) for _ in range(30)], page_faults()
    for size in range(100 * KiB, 2 * MiB, 100 * KiB):
        for array in arrays:
            array.resize(size, refcheck=False)
    assert page_faults() - start < 1.3 * len(arrays) * 2 * MiB / (4 * KiB)
    assert all(array[0] == array.sum() == 1 for array in arrays)
