import ctypes

import numpy as np
import pytest
from support import MiB, fill, library, python

import allocator
from allocator import Arena, MisuseError


@pytest.fixture
def arena():
    return Arena(debug=True)


@pytest.mark.parametrize("size", [1, 64, 1000, 100_000, 2 * MiB])
def test_an_overrun_of_one_byte_is_reported_at_the_free(arena, size, capfd):
    with arena.allocate(size) as buffer:
        ctypes.memset(buffer.ptr, 0, size + 1)
    message = f"overrun: offset {size} of block #1 of {size} bytes"
    assert message in capfd.readouterr().err
    with pytest.raises(MisuseError, match=message):
        arena.check()
    arena.check(leaks=True)


def test_an_overrun_names_the_framework(arena):
    with allocator.using(arena):
        array = np.empty(10)
    np.lib.stride_tricks.as_strided(array, (11,))[10] = 1
    with pytest.raises(MisuseError, match=r"overrun: offset 80 .* \(numpy\)"):
        arena.check()


def test_a_write_after_free_is_reported_and_hits_no_other_block(arena):
    with arena.allocate(256) as buffer:
        address = buffer.ptr
    successor = fill(arena.allocate(256), 1)
    ctypes.memset(address + 17, 0, 1)
    with pytest.raises(MisuseError, match="write after free: offset 17 of block #1"):
        arena.check()
    assert set(bytes(successor)) == {1}


def test_a_double_free_is_reported(arena):
    with arena.allocate(256) as buffer:
        address = buffer.ptr
    library().allocator_free(ctypes.c_void_p(arena.handle), ctypes.c_void_p(address), None)
    with pytest.raises(MisuseError, match="double free of block #1 of 256 bytes"):
        arena.check()
    assert (arena.stats().faults, arena.stats().frees) == (1, 1)


def test_leaks_are_listed_when_asked_for(arena):
    blocks = [fill(arena.allocate(size), 1) for size in (10, 20, 30)]
    blocks[1].close()
    arena.check()
    with pytest.raises(MisuseError, match=r"(?s)leak: 40 B still live in 2 blocks.*#1.*#3"):
        arena.check(leaks=True)


def test_leaks_are_reported_at_exit():
    result = python("""
        import ctypes, allocator
        leaked = allocator.Arena(debug=True).allocate(123)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaked))
    """)
    assert "leak: 123 B still live in 1 block" in result.stderr
