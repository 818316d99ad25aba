"""Arrow's large buffers come from the arena, with or without `allocator run`."""

import os

import pytest
from support import MiB, cli, drawn_by, in_fresh_process, python


@pytest.mark.parametrize("imported_first", [False, True])
@in_fresh_process
def test_buffers_are_served_and_arrow_still_counts_them(imported_first):
    import allocator

    if imported_first:
        import pyarrow as pa

        earlier = [pa.allocate_buffer(MiB, pool) for pool in (None, pa.system_memory_pool())]
    allocator.install()
    import pyarrow as pa
    import pyarrow.compute as pc

    assert allocator.hooks.status()["arrow"].state == "hooked"
    assert "ARROW_DEFAULT_MEMORY_POOL" not in os.environ
    counted = pa.total_allocated_bytes()
    column = pc.cumulative_sum(pa.repeat(pa.scalar(1), MiB))
    assert pa.total_allocated_bytes() >= counted + 8 * MiB
    assert drawn_by("arrow") >= 16 * MiB
    allocator.uninstall()
    drawn = drawn_by("arrow")
    assert pc.add(column, 1)[-1].as_py() == MiB + 1
    assert drawn_by("arrow") == drawn
    column = earlier = None  # noqa: F841
    assert allocator.default_arena().stats().frameworks["arrow"].live_bytes == 0


PROGRAM = """
import allocator, pyarrow as pa
buffer = pa.allocate_buffer(64 << 20)
hook, stats = allocator.hooks.status()["arrow"], allocator.default_arena().stats()
print(hook.state, stats.frameworks["arrow"].live_bytes >> 20, pa.default_memory_pool().backend_name)
"""


def test_under_run_they_count_as_arrows_and_not_as_mallocs():
    assert cli("run", "-c", PROGRAM).stdout == "hooked 64 system\n"


def test_under_a_limit_arrow_keeps_its_pool_unless_it_is_named():
    own = python("import pyarrow; print(pyarrow.default_memory_pool().backend_name)").stdout
    assert cli("run", "--limit", "32MiB", "-c", PROGRAM).stdout == f"off 0 {own}"
    named = cli("run", "--limit", "32MiB", "--frameworks", "arrow", "-c", PROGRAM, status=1)
    assert "ArrowMemoryError" in named.stderr


def test_a_pool_that_the_user_has_chosen_stays():
    result = cli("run", "-c", PROGRAM, env={"ARROW_DEFAULT_MEMORY_POOL": "mimalloc"})
    assert (result.stdout, result.stderr) == ("off 0 mimalloc\n", "")
