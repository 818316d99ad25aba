"""The pytest plugin. Installing the package registers it."""

from collections.abc import Iterator

import pytest

from allocator.testing._gpu import SimulatedGpu, simulate

__all__ = ["simulated_gpu"]


@pytest.fixture
def simulated_gpu(request: pytest.FixtureRequest) -> Iterator[SimulatedGpu]:
    """A simulated GPU that fails the test if hazards are left.

    An indirect parameter is a vendor, or a dictionary of `simulate`'s arguments.
    """
    settings = getattr(request, "param", {})
    with simulate(**settings) if isinstance(settings, dict) else simulate(settings) as gpu:
        yield gpu
    if gpu.hazards:
        pytest.fail("\n".join(["the simulated GPU saw:", *map(str, gpu.hazards)]), pytrace=False)
