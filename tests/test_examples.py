"""Other projects' builds, as examples/ shows them."""

import shutil
import sys

import numpy as np
import pytest
from flavours import build
from markers import full
from support import ROOT, python, run

import allocator


@pytest.mark.parametrize("source", ["python package", full("cmake install"), full("FetchContent")])
def test_the_c_program_builds_and_runs_without_python(tmp_path, source):
    if source == "cmake install":
        run("cmake", "--install", build("plain", "allocator"), "--prefix", tmp_path / "prefix")
    flag, home = {
        "python package": (
            f"allocator_DIR={allocator.get_cmake_dir()}",
            allocator.get_library_dir(),
        ),
        "cmake install": (f"CMAKE_PREFIX_PATH={tmp_path / 'prefix'}", tmp_path / "prefix"),
        "FetchContent": ("CMAKE_DISABLE_FIND_PACKAGE_allocator=ON", tmp_path / "_deps"),
    }[source]
    strict = "-DCMAKE_C_FLAGS=-std=c99 -Wall -Wextra -Wpedantic -Werror"
    run("cmake", "-S", ROOT / "examples/c_program", "-B", tmp_path, f"-D{flag}", strict)
    run("cmake", "--build", tmp_path, "--parallel", 2)

    found, refused, left = run(tmp_path / "primes").stdout.splitlines()
    assert (found, left) == ("664579 primes, the last 9999991", "0 bytes still live")
    assert refused.startswith("refused: cpu cannot allocate 24 MiB")
    libraries = run("ldd", tmp_path / "primes").stdout
    assert f"liballocator.so => {home}" in libraries
    assert "libpython" not in libraries


def test_the_planned_graph_runs_from_one_slab(tmp_path):
    found = f"-Dallocator_DIR={allocator.get_cmake_dir()}"
    run("cmake", "-S", ROOT / "examples/planned_graph", "-B", tmp_path, found)
    run("cmake", "--build", tmp_path)
    x = np.linspace(-1, 1, 4096)
    hidden = np.maximum(np.concatenate([np.sin(x), np.cos(x)]), 0)
    expected = (hidden.reshape(2, -1).mean(0) + x).sum()

    plan, result, calls = run(tmp_path / "planned_graph").stdout.splitlines()
    assert plan == "65536 bytes in place of 114692, optimal"
    assert float(result.removeprefix("sum ")) == pytest.approx(expected, rel=1e-4)
    assert calls == "1 allocation"


@pytest.mark.parametrize("name", ["with_cuda_bindings", "with_hip_python"])
def test_the_vendors_bindings_work_with_our_buffers(name):
    result = run(sys.executable, ROOT / f"examples/gpu/{name}.py", "--simulate")
    assert (result.stdout, result.stderr) == ("[42 42 42 42]\n", "")


def test_the_cython_extension_shares_pythons_arenas(tmp_path):
    shutil.copytree(ROOT / "examples/cython_extension", tmp_path, dirs_exist_ok=True)
    run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=tmp_path)
    code = """
        import allocator, pytest
        from edit_distance import edit_distance
        print(edit_distance("kitten", "sitting"), allocator.default_arena().stats().peak_live_bytes)
        with pytest.raises(allocator.OutOfMemoryError, match="limit 64 KiB"):
            edit_distance("a", "b" * 10_000, allocator.Arena(limit="64KiB"))
    """
    assert python(code, cwd=tmp_path).stdout == "3 64\n"
