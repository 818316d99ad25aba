import gc
import signal

import flavours
import pytest

import allocator

# A shell's background job inherits SIGINT as ignored, and would pass that on to the Ctrl-C tests.
signal.signal(signal.SIGINT, signal.default_int_handler)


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
    """Returns the folder in which CMake has built the library."""
    return flavours.build("plain", "allocator")
