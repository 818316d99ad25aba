"""CuPy's ROCm wheel, unmodified, on the simulator."""

import pytest
from support import in_fresh_process

from allocator import testing

pytestmark = pytest.mark.clients


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    for name, value in testing.client_environment("rocm").items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("schedule", ["lazy", 1])
@in_fresh_process
def test_arrays_cross_streams_and_devices(schedule):
    from allocator import testing

    gpu = testing.simulate_until_exit("rocm", devices=2, schedule=schedule)
    import cupy
    import numpy as np

    values = np.arange(1000)
    up, down = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    with up:
        array = cupy.asarray(values)
    down.wait_event(up.record())
    with down:
        assert (array.get() == values).all()
    with cupy.cuda.Device(1):
        assert not cupy.zeros(10).get().any()
    assert gpu.used_bytes(0) >= values.nbytes
    assert (gpu.hazards, gpu.touched_devices) == ([], {0, 1})


@in_fresh_process
def test_a_missing_wait_is_reported_and_a_kernel_fails():
    from allocator import testing

    gpu = testing.simulate_until_exit("rocm")
    import cupy
    import numpy as np

    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.asarray(np.ones(8))
    assert not array.get().any()
    assert [hazard.kind for hazard in gpu.hazards] == ["unordered"]
    with pytest.raises(RuntimeError):
        array + 1
