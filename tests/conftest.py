import gc
import os
import signal

import pytest

import allocator

# A shell's background job inherits SIGINT as ignored, and would pass that on to the Ctrl-C tests.
signal.signal(signal.SIGINT, signal.default_int_handler)

# By default an idle OpenMP thread spins, which takes a core from the test in the other worker.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_collection_finish():
    """Hides the imported frameworks from the garbage collector, which would scan them often."""
    gc.collect()
    gc.freeze()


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
