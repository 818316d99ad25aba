"""What a block's owner does to its pages ends with the block, as it does when glibc unmaps one."""

import ctypes
import mmap
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import MiB, fill, in_fresh_process, is_filled

libc = ctypes.CDLL(None, use_errno=True)
MADV_WIPEONFORK = 18

#: Each is a function of the C library, with the arguments that follow the address and the size.
CHANGES = {
    "not inherited": (libc.madvise, mmap.MADV_DONTFORK),
    "wiped in a child": (libc.madvise, MADV_WIPEONFORK),
    "not dumped": (libc.madvise, mmap.MADV_DONTDUMP),
    "read at random": (libc.madvise, mmap.MADV_RANDOM),
    "read-only": (libc.mprotect, mmap.PROT_READ),
    "inaccessible": (libc.mprotect, 0),
    "locked": (libc.mlock,),
}


def flags_of(buffer):
    """The kernel's flags for all the mappings under `buffer`, apart from our own advice."""
    pattern = r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)
    return {
        frozenset(flags.split()) - {"hg", "nh", "sd"}
        for begin, end, flags in found
        if int(begin, 16) < buffer.ptr + buffer.nbytes and buffer.ptr < int(end, 16)
    }


@pytest.mark.parametrize(("size", "rounds"), [(200_001, 1), (4_000_001, 1), (32 * MiB + 1, 4)])
@pytest.mark.parametrize("change", CHANGES)
def test_the_next_block_has_plain_pages(arena, change, size, rounds):
    call, *arguments = CHANGES[change]
    neighbour = arena.allocate(100)
    for _ in range(rounds):
        buffer = None
        buffer = fill(arena.allocate(size, zeroed=True), 1)
    plain = flags_of(neighbour)
    # Libraries round outward to whole pages. The size is within the usual limit on locked memory.
    start = buffer.ptr // mmap.PAGESIZE * mmap.PAGESIZE
    assert call(ctypes.c_void_p(start), ctypes.c_size_t(min(size, 4 * MiB)), *arguments) == 0
    assert flags_of(buffer) != plain
    address = buffer.ptr
    buffer.close()
    for _ in range(3):
        followers = [fill(arena.allocate(size, zeroed=zeroed), 2) for zeroed in (True, False)]
        assert all(flags_of(follower) == plain for follower in followers)
        del followers
    assert flags_of(SimpleNamespace(ptr=address, nbytes=size)) == plain


def test_every_block_of_a_first_batch_is_reset(arena):
    blocks = [arena.allocate(130_000 + 4096) for _ in range(10_000)]
    plain, low, high = flags_of(blocks[0]), min(b.ptr for b in blocks), max(b.ptr for b in blocks)
    for block in blocks:
        assert libc.madvise(ctypes.c_void_p(block.ptr), block.nbytes, mmap.MADV_DONTFORK) == 0
    del blocks, block
    around = flags_of(SimpleNamespace(ptr=low, nbytes=high - low))
    assert plain <= around
    assert not any("dc" in flags for flags in around)


def test_a_file_that_was_mapped_over_a_block_is_not_handed_on(arena, tmp_path):
    size, path = 32 * MiB, tmp_path / "file"
    path.write_bytes(b"x" * size)
    with arena.allocate(size) as buffer, path.open("r+b") as file:
        place = ctypes.c_void_p(buffer.ptr), ctypes.c_size_t(size)
        map_fixed, protection = 0x10, mmap.PROT_READ | mmap.PROT_WRITE
        libc.mmap(*place, protection, mmap.MAP_SHARED | map_fixed, file.fileno(), ctypes.c_long())
        assert is_filled(buffer, ord("x"))
    zeros = arena.allocate(size, zeroed=True)
    assert is_filled(zeros, 0)
    fill(zeros, 1)
    assert path.read_bytes() == b"x" * size


def test_a_live_neighbour_keeps_its_flags(arena):
    first, second, third = (fill(arena.allocate(5 * MiB), 1) for _ in range(3))
    size = ctypes.c_size_t(second.nbytes)
    assert libc.madvise(ctypes.c_void_p(second.ptr), size, mmap.MADV_DONTFORK) == 0
    first.close()
    third.close()
    assert all("dc" in flags for flags in flags_of(second))


@in_fresh_process
def test_a_child_can_read_an_array_whose_pages_were_once_kept_from_it():
    import mmap

    import numpy as np

    import allocator

    allocator.install()
    for step in range(5):
        array = np.full(40 * MiB, step, np.uint8)
        if (child := os.fork()) == 0:
            os._exit(int(array.min() != step))
        assert os.waitpid(child, 0)[1] == 0
        pages = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.size)
        assert ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTFORK) == 0
        # The pages move, and leave the flag at their old addresses too.
        array.resize((45 + 200 * (step % 2)) * MiB, refcheck=False)
        del array
