import numpy as np
import pytest
from support import GiB, KiB, MiB

from allocator import Arena
from allocator._device import describe


@pytest.mark.parametrize(
    ("size", "count"),
    [
        (0, 0),
        (np.int32(7), 7),
        (8e9, 8 * 10**9),
        ("4096", 4096),
        ("1_000", 1000),
        ("1e6", 10**6),
        ("12 bytes", 12),
        ("8GiB", 8 * GiB),
        ("8 gb", 8 * 10**9),
        ("1.5G", 3 * GiB // 2),
        ("1.1GB", 1_100_000_000),
        (" 512 Mi ", 512 * MiB),
        (".5k", KiB // 2),
        ("2TiB", 2048 * GiB),
    ],
)
def test_sizes_are_read_as_people_type_them(size, count):
    assert Arena(limit=size).limit == count


def test_a_percentage_is_of_the_devices_memory():
    assert Arena(limit="12.5%").limit == describe("cpu")["memory_bytes"] // 8


@pytest.mark.parametrize(
    ("size", "error", "cause"),
    [
        (-1, ValueError, "negative"),
        ("-1G", ValueError, "negative"),
        (2**63, ValueError, "too large"),
        ("9EiB", ValueError, "too large"),
        ("1.5", ValueError, "fraction of a byte"),
        ("1,5G", ValueError, "comma"),
        ("101%", ValueError, "more than all"),
        ("", ValueError, "not a size"),
        ("8 gigs", ValueError, "not a size"),
        ("9" * 10_000, ValueError, "not a size"),
        (1.5, TypeError, "whole number"),
        (float("nan"), TypeError, "whole number"),
        (True, TypeError, "whole number"),
        (None, TypeError, "whole number"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_size_is_named_and_changes_nothing(arena, size, error, cause):
    before = arena.stats()
    with pytest.raises(error, match=cause):
        arena.allocate(size)
    assert arena.stats() == before
