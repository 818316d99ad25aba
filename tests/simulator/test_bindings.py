"""The vendors' own Python bindings run on the simulator unmodified."""

import numpy as np
import pytest

from allocator import testing
from allocator.testing._clients import has_real_driver


def ok(result):
    status, *values = result
    assert int(status) == 0, status
    return values[0] if len(values) == 1 else values


def simulation(vendor):
    if has_real_driver(vendor):
        pytest.skip("the bindings would load the real driver")
    with testing.simulate(vendor, devices=2, memory="1GiB") as gpu:
        yield gpu
        assert gpu.hazards == []


@pytest.fixture
def nvidia():
    yield from simulation("cuda")


@pytest.fixture
def amd():
    yield from simulation("rocm")


@pytest.fixture
def cu(nvidia):
    cu = pytest.importorskip("cuda.bindings.driver")
    ok(cu.cuInit(0))
    ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(ok(cu.cuDeviceGet(1))))))
    return cu


@pytest.fixture
def hip(amd):
    hip = pytest.importorskip("hip").hip
    ok(hip.hipSetDevice(1))
    return hip


def test_cuda_bindings_copy_across_two_streams(cu, nvidia):
    source, result = np.arange(64, dtype=np.uint8), np.zeros(64, np.uint8)
    block, event = ok(cu.cuMemAlloc(64)), ok(cu.cuEventCreate(0))
    up, down = (ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)) for _ in range(2))
    ok(cu.cuMemcpyHtoDAsync(block, source, 64, up))
    ok(cu.cuEventRecord(event, up))
    assert cu.cuEventQuery(event) == (cu.CUresult.CUDA_ERROR_NOT_READY,)
    ok(cu.cuStreamWaitEvent(down, event, 0))
    ok(cu.cuMemcpyDtoHAsync(result, block, 64, down))
    ok(cu.cuStreamSynchronize(down))
    assert (result == source).all()

    attribute = cu.CUpointer_attribute
    assert ok(cu.cuPointerGetAttribute(attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, block)) == 1
    kind = ok(cu.cuPointerGetAttribute(attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, block))
    assert kind == cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
    assert ok(cu.cuMemGetInfo()) == [2**30 - 64, 2**30]
    assert ok(cu.cuStreamGetCtx(up)) == ok(cu.cuCtxGetCurrent())
    ok(cu.cuCtxSynchronize())
    ok(cu.cuMemFree(block))
    assert nvidia.touched_devices == {1}


def test_cuda_bindings_map_virtual_memory(cu, nvidia):
    properties, access = cu.CUmemAllocationProp(), cu.CUmemAccessDesc()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (properties.location, access.location):
        location.type, location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, 1
    least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    size = ok(cu.cuMemGetAllocationGranularity(properties, least))
    address = ok(cu.cuMemAddressReserve(size, 0, 0, 0))
    ok(cu.cuMemMap(address, size, 0, ok(cu.cuMemCreate(size, properties, 0)), 0))
    ok(cu.cuMemSetAccess(address, size, [access], 1))
    ok(cu.cuMemsetD8(address, 7, 16))
    result = np.zeros(16, np.uint8)
    ok(cu.cuMemcpyDtoH(result, address, 16))
    assert (result == 7).all()
    assert nvidia.used_bytes(1) == size


def test_cuda_bindings_say_which_function_is_not_simulated(cu):
    with pytest.raises(RuntimeError, match="cuMemAllocPitch"):
        cu.cuMemAllocPitch(16, 16, 4)


def test_hip_python_copies_across_two_streams(hip, amd):
    source, result = np.arange(64, dtype=np.uint8), np.zeros(64, np.uint8)
    block, event, kind = ok(hip.hipMalloc(64)), ok(hip.hipEventCreate()), hip.hipMemcpyKind
    up, down = (ok(hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking)) for _ in range(2))
    ok(hip.hipMemcpyAsync(block, source, 64, kind.hipMemcpyHostToDevice, up))
    ok(hip.hipEventRecord(event, up))
    ok(hip.hipStreamWaitEvent(down, event, 0))
    ok(hip.hipMemcpyAsync(result, block, 64, kind.hipMemcpyDeviceToHost, down))
    ok(hip.hipStreamSynchronize(down))
    assert (result == source).all()

    backwards = hip.hipMemcpy(result, block, 64, kind.hipMemcpyHostToDevice)
    assert backwards[0] == hip.hipError_t.hipErrorInvalidValue
    assert ok(hip.hipMemGetInfo()) == [2**30 - 64, 2**30]
    ok(hip.hipFree(block))
    assert amd.touched_devices == {1}


def test_a_missing_wait_in_hip_python_code_is_reported(hip, amd):
    block = ok(hip.hipMalloc(64))
    for _ in range(2):
        stream = ok(hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking))
        ok(hip.hipMemsetAsync(block, 0, 64, stream))
    assert [(hazard.kind, hazard.stream) for hazard in amd.hazards] == [("unordered", int(stream))]
    amd.clear_hazards()
