"""The bug of microsoft/onnxruntime#15903, end to end."""

import pytest

from allocator import MemoryType, device_for, testing

CASES = [
    (provider, index) for provider in ("cuda", "tensorrt", "rocm", "migraphx") for index in (0, 1)
]


@pytest.mark.parametrize(("provider", "index"), CASES)
def test_with_our_table_the_host_reads_the_shape(provider, index):
    assert testing.check_memory_types(device_for, provider, index) == [16, 256, 128]


@pytest.mark.parametrize(("provider", "index"), CASES)
def test_with_cpu_input_on_pinned_memory_it_reads_a_stale_mask_and_is_told_why(provider, index):
    def refactored(provider, role, index):
        return device_for(provider, role and MemoryType.CPU_OUTPUT, index)

    with pytest.raises(AssertionError, match=r"host read \[72340172838076673, .*unfinished copy"):
        testing.check_memory_types(refactored, provider, index)


@pytest.mark.parametrize("role", [MemoryType.DEFAULT, MemoryType.CPU_OUTPUT])
def test_a_mapping_that_forgets_the_index_is_caught(role):
    def forgetful(provider, asked, index):
        return device_for(provider, asked, 0 if asked == role else index)

    with pytest.raises(AssertionError, match=rf"{role.name} .* mapped to cuda\w*:0"):
        testing.check_memory_types(forgetful, "cuda", 1)
