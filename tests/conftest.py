import fcntl
import gc

import pytest
from support import ROOT, run

import allocator


@pytest.fixture
def arena():
    return allocator.Arena()


@pytest.fixture
def installed():
    """The default arena, with every framework hooked to it for the length of the test."""
    gc.collect()
    allocator.install()
    yield allocator.default_arena()
    allocator.uninstall()


@pytest.fixture(scope="session")
def cmake_build():
    """The CMake build of the core and its native tests, made once for all of pytest's workers."""
    folder = ROOT / "build" / "native"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        flags = "-DALLOCATOR_BUILD_TESTS=ON", "-DCMAKE_CXX_FLAGS=-O2 -D_GLIBCXX_ASSERTIONS"
        run("cmake", "-S", ROOT, "-B", folder, *flags)
        run("cmake", "--build", folder, "--parallel", 2)
    return folder
