"""Under `allocator run`, the large requests that libraries make of malloc come from the arena."""

import json
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
from support import TESTS, cli, python, run

import allocator

PREAMBLE = """
import ctypes, os, sys, allocator
from allocator.hooks._native import is_arena_memory
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
is_ours = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(is_arena_memory)
state = lambda: allocator.hooks.status()["malloc"]
"""


def under_run(code, *arguments, options=(), **how):
    result = cli("run", *options, "-c", PREAMBLE + textwrap.dedent(code), *arguments, **how)
    assert result.stderr == ""
    return result.stdout


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    library = tmp_path_factory.mktemp("malloc") / "user.so"
    flags = "-std=c++17", "-shared", "-fPIC", "-pthread", "-fno-builtin", "-w"
    run("g++", *flags, TESTS / "hooks/malloc_user.cpp", "-o", library)
    return library


@pytest.mark.parametrize("options", [[], ["--debug"]], ids=["plain", "debug"])
def test_every_relative_of_malloc_is_served_and_keeps_its_contract(user, options):
    code = """
        user = ctypes.CDLL(sys.argv[1])
        assert user.count_served(is_ours) == 10
        assert not is_arena_memory(libc.malloc(60_000))
        user.check_edges()
        user.churn_and_fork()
        stats = allocator.default_arena().stats()
        assert stats.frameworks["malloc"].allocations > 1000 and stats.faults == 0
        assert stats.live_bytes < 8 << 20 and state().state == "hooked"
    """
    under_run(code, user, options=options, timeout=120)


def test_a_users_own_preloaded_malloc_keeps_the_small_requests(user, tmp_path):
    other = tmp_path / "other.so"
    run("cc", "-shared", "-fPIC", "-fno-builtin", TESTS / "hooks/other_malloc.c", "-o", other)
    code = """
        user = ctypes.CDLL(sys.argv[1])
        calls = ctypes.c_size_t.in_dll(libc, "other_malloc_calls")
        before = calls.value
        assert user.count_served(is_ours) == 10
        user.churn_and_fork()
        assert calls.value > before + 1000
    """
    under_run(code, user, env={"LD_PRELOAD": str(other)}, timeout=120)


def test_code_that_finds_free_in_the_c_library_itself_can_free_our_blocks(user):
    code = """
        deeply_bound = ctypes.CDLL(sys.argv[1], os.RTLD_DEEPBIND)
        for free in ctypes.CDLL("libc.so.6").free, deeply_bound.release:
            assert is_arena_memory(block := libc.malloc(5 << 20))
            free(ctypes.c_void_p(block))
            assert not is_arena_memory(block)
    """
    under_run(code, user)


def test_blocks_outlive_the_hook_in_both_directions():
    under_run("""
        served = bytearray(b"a") * (1 << 20)
        allocator.uninstall()
        assert state().state == "off" and not is_arena_memory(libc.malloc(1 << 20))
        foreign = bytearray(b"b") * (1 << 20)
        served *= 3
        allocator.install()
        assert state().state == "hooked" and is_arena_memory(libc.malloc(1 << 20))
        foreign *= 3
        assert served == b"a" * (3 << 20) and foreign == b"b" * (3 << 20)
    """)


@pytest.mark.parametrize("set_by", ["the option", "the program", "ulimit -v"])
def test_under_a_limit_malloc_is_left_alone_unless_it_is_named(set_by):
    code = """
        if sys.argv[1] == "the program":
            allocator.default_arena().limit = "16MiB"
        assert not is_arena_memory(block := libc.malloc(64 << 20)) and block
        assert state().state == "off" and state().reason
    """
    if set_by == "ulimit -v":
        command = sys.executable, "-m", "allocator", "run", "-c", PREAMBLE + textwrap.dedent(code)
        run("sh", "-c", 'ulimit -v 4000000; exec "$@"', "sh", *command, set_by)
    else:
        under_run(code, set_by, options=["--limit", "16MiB"] * (set_by == "the option"))


def test_when_it_is_named_malloc_counts_against_the_limit():
    code = """
        assert libc.malloc(64 << 20) is None and is_arena_memory(libc.malloc(8 << 20))
        assert allocator.default_arena().stats().failures == 1
    """
    under_run(code, options=["--limit", "32MiB", "--frameworks", "numpy,malloc"])


def test_children_run_as_before_and_python_ones_are_served():
    code = """
        import json, subprocess
        sort = subprocess.run("seq 200000 | sort -rn | head -1", shell=True, capture_output=True)
        probe = "import allocator; print(allocator.hooks.status()['malloc'].state)"
        child = subprocess.check_output([sys.executable, "-c", probe], text=True)
        print(json.dumps([sort.stdout.decode(), sort.stderr.decode(), child]))
    """
    assert json.loads(under_run(code)) == ["200000\n", "", "hooked\n"]


def test_the_preloaded_library_needs_only_the_c_library():
    library = Path(allocator.get_library_dir(), "liballocator_preload.so")
    needed = [line for line in run("readelf", "-d", library).stdout.split("\n") if "NEEDED" in line]
    assert needed
    assert not any(name in line for line in needed for name in ("stdc++", "allocator", "libgcc"))


def test_it_is_served_from_a_folder_with_a_space(tmp_path):
    folder = tmp_path / "my packages"
    shutil.copytree(Path(allocator.__file__).parent, folder / "allocator")
    code = "print(allocator.__file__, state().state)"
    output = under_run(code, cwd=tmp_path, env={"PYTHONPATH": str(folder)})
    assert output == f"{folder}/allocator/__init__.py hooked\n"


def test_a_running_process_cannot_have_it_and_is_told_why():
    result = python("""
        import allocator
        print(allocator.install()["malloc"])
        print(allocator.install("malloc")["malloc"].state)
    """)
    reason = "only `allocator run` can serve it"
    assert result.stdout == f"Hook(state='off', version=None, reason={reason!r})\nunsupported\n"
    assert result.stderr.count(reason) == 1


def test_the_core_works_beside_a_malloc_that_lacks_aligned_alloc(tmp_path):
    """Some builds of jemalloc do, and crash if they are given a block of glibc's to free."""
    flags = "-shared", "-fPIC", "-fno-builtin", "-DWITHOUT_ALIGNED_ALLOC"
    run("cc", *flags, TESTS / "hooks/other_malloc.c", "-o", tmp_path / "other.so")
    code = """
        import threading, allocator
        arena = allocator.Arena()
        thread = threading.Thread(target=lambda: len([arena.allocate(100) for _ in range(5000)]))
        thread.start(), thread.join()
        arena.trim()
        del arena
    """
    assert python(code, env={"LD_PRELOAD": str(tmp_path / "other.so")}).stderr == ""
