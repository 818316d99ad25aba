import ctypes
from pathlib import Path

import pytest
from support import MiB, run

import allocator
from allocator import Arena, testing


@pytest.fixture(scope="module")
def stress(tmp_path_factory):
    built, home = tmp_path_factory.mktemp("stress") / "stress.so", allocator.get_library_dir()
    flags = "-std=c++17", "-O2", "-shared", "-fPIC", f"-I{allocator.get_include()}", "-o", built
    run("g++", *flags, Path(__file__).with_name("stress.cpp"), f"-L{home}", "-lallocator")
    return ctypes.CDLL(built).stress


@pytest.mark.parametrize("operations", [40_000, pytest.param(10**6, marks=pytest.mark.full)])
@pytest.mark.parametrize("schedule", ["lazy", "eager", 3])
@pytest.mark.parametrize("vendor", ["cuda", "rocm"])
def test_random_work_meets_no_hazard_and_never_passes_the_limit(
    stress, vendor, schedule, operations
):
    simulator = ctypes.CDLL(Path(allocator.get_library_dir(), "liballocator_simulator.so"))
    kernels = simulator.allocator_simulator_fill, simulator.allocator_simulator_expect
    # The GPUs are no larger than the limit, so the driver would refuse whatever went past it.
    with testing.simulate(vendor, devices=2, memory="24MiB", schedule=schedule) as gpu:
        names = [f"{vendor}{kind}:{index}" for index in (0, 1) for kind in ("", "_pinned")]
        arenas = [Arena(name, "12MiB" if "pinned" in name else "24MiB") for name in names]
        streams = [None, gpu.stream(0).handle, gpu.stream(1).handle, gpu.stream(1).handle]
        four = ctypes.c_void_p * 4
        handles = four(*(arena.handle for arena in arenas))
        refused = stress(
            *kernels, int(vendor == "rocm"), handles, four(*streams), ctypes.c_long(operations)
        )
        gpu.synchronize()
        assert gpu.hazards == []
        assert 0 < refused < operations / 20
        assert gpu.peak_pinned_bytes <= 24 * MiB
        for arena in arenas:
            assert (arena.stats().live_bytes, arena.stats().faults) == (0, 0)
            assert arena.stats().peak_reserved_bytes <= arena.limit
