import copy
import pickle

import pytest

from allocator import Arena, Device, DeviceUnavailableError, MemoryType, device_for

TABLE = {
    "cpu": ("cpu", "cpu", "cpu"),
    "dnnl": ("cpu", "cpu", "cpu"),
    "cuda": ("cuda:{}", "cpu", "cuda_pinned:{}"),
    "tensorrt": ("cuda:{}", "cpu", "cuda_pinned:{}"),
    "rocm": ("rocm:{}", "cpu", "rocm_pinned:{}"),
    "migraphx": ("rocm:{}", "cpu", "rocm_pinned:{}"),
}
ROLES = MemoryType.DEFAULT, MemoryType.CPU_INPUT, MemoryType.CPU_OUTPUT


@pytest.mark.parametrize("index", [0, 1, 3])
@pytest.mark.parametrize("provider", TABLE)
def test_providers_map_roles_to_devices(provider, index):
    found = [str(device_for(provider, role, index=index)) for role in ROLES]
    assert found == [name.format(index) for name in TABLE[provider]]


def test_memory_types_have_onnx_runtimes_values():
    assert [int(role) for role in ROLES] == [0, -2, -1]
    assert device_for("cuda", -1, 2) == Device("cuda_pinned:2")


@pytest.mark.parametrize(
    ("spelling", "provider"),
    [
        ("CUDAExecutionProvider", "cuda"),
        ("TensorrtExecutionProvider", "tensorrt"),
        ("MIGraphXExecutionProvider", "migraphx"),
        ("ROCMExecutionProvider", "rocm"),
        ("DnnlExecutionProvider", "dnnl"),
        ("onednn", "dnnl"),
    ],
)
def test_other_spellings_of_providers(spelling, provider):
    assert all(device_for(spelling, role, 1) == device_for(provider, role, 1) for role in ROLES)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("Cpu", "cpu"),
        ("cpu:0", "cpu"),
        ("cuda", "cuda:0"),
        ("CudaPinned:1", "cuda_pinned:1"),
        ("hip:2", "rocm:2"),
        ("migraphx:0", "rocm:0"),
        ("HipPinned", "rocm_pinned:0"),
    ],
)
def test_spellings_of_one_place_are_equal_and_round_trip(spelling, name):
    device = Device(spelling)
    assert str(device) == name
    assert len({device, Device(name), Device(device), copy.deepcopy(device)}) == 1
    assert pickle.loads(pickle.dumps(device)) == device


def test_places_differ_by_kind_and_index():
    names = "cpu", "cuda:0", "cuda:1", "cuda_pinned:0", "cuda_pinned:1", "rocm:0", "rocm_pinned:0"
    assert len(set(map(Device, names))) == len(names)
    assert (Device("rocm_pinned:3").kind, Device("rocm_pinned:3").index) == ("rocm_pinned", 3)


def test_a_device_is_immutable():
    device = Device("cuda:1")
    with pytest.raises(AttributeError):
        device.index = 2
    device.__init__("cpu")
    assert device == Device("cuda:1")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("tpu:0", "unknown device 'tpu:0'"),
        ("", "unknown device"),
        ("cpu\0:1", "unknown device"),
        ("cuda:", "index"),
        ("cuda:-1", "index"),
        ("cuda:1.5", "index"),
        ("cuda:99999999999", "index"),
        ("cpu:1", "only one cpu"),
    ],
)
def test_a_bad_device_name_is_refused_with_the_cause(name, cause):
    with pytest.raises(ValueError, match=cause):
        Device(name)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        (("cdua", 0), ValueError, "unknown provider 'cdua'"),
        (("cuda", 1), ValueError, "unknown memory type 1"),
        (("cuda", 0, -1), ValueError, "index -1"),
        (("cuda", 0, 2**70), ValueError, "out of range"),
        (("cuda", "DEFAULT"), TypeError, "memory type"),
        ((None, 0), TypeError, "provider"),
    ],
)
def test_a_bad_lookup_is_refused_with_the_cause(arguments, error, cause):
    with pytest.raises(error, match=cause):
        device_for(*arguments)


def test_an_arena_on_a_missing_device_gives_the_reason():
    with pytest.raises(DeviceUnavailableError, match="rocm:63 is unavailable: "):
        Arena("migraphx:63")
