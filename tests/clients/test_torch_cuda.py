"""PyTorch's CUDA wheel, unmodified, on the simulator."""

import pytest
from support import in_fresh_process

from allocator import testing

pytestmark = pytest.mark.clients


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    for name, value in testing.client_environment("cuda").items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("expandable", [False, True])
@in_fresh_process
def test_tensors_cross_streams_and_devices(expandable):
    import os
    import warnings

    from allocator import testing

    os.environ["PYTORCH_ALLOC_CONF"] = f"expandable_segments:{expandable}"
    warnings.filterwarnings("ignore", "nvmlDeviceGetGpuFabricInfoV")
    gpu = testing.simulate_until_exit("cuda", devices=2)
    import torch

    values, stream = torch.arange(1000).pin_memory(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        tensor = values.to("cuda", non_blocking=True)
    torch.cuda.current_stream().wait_stream(stream)
    assert torch.equal(tensor.to("cuda:1").cpu(), values)
    assert gpu.used_bytes(0) == torch.cuda.memory_reserved(0)
    assert bool(gpu.live_objects["mappings"]) == expandable
    del tensor
    torch.cuda.empty_cache()
    assert (gpu.used_bytes(0), gpu.hazards) == (0, [])


@pytest.mark.parametrize("recorded", [False, True])
@in_fresh_process
def test_a_forgotten_record_stream_is_reported(recorded):
    from allocator import testing

    gpu = testing.simulate_until_exit("cuda")
    import torch

    side, result = torch.cuda.Stream(), torch.empty(8).pin_memory()
    tensor = torch.ones(8).cuda()
    with torch.cuda.stream(side):
        result.copy_(tensor, non_blocking=True)
    if recorded:
        tensor.record_stream(side)
    del tensor
    torch.zeros(8).cuda()
    side.synchronize()
    assert result.all() == recorded
    assert [hazard.kind for hazard in gpu.hazards] == ([] if recorded else ["unordered"])


@in_fresh_process
def test_a_kernel_fails_loudly():
    from allocator import testing

    gpu = testing.simulate_until_exit("cuda")
    import torch

    with pytest.raises(RuntimeError, match="cudaErrorNotSupported"):
        torch.ones(8).cuda() + 1
    assert [hazard.kind for hazard in gpu.hazards] == ["unsupported"]
