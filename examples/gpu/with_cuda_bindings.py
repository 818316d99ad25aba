"""Our buffers with cuda-bindings' streams and calls. Pass --simulate if there is no GPU."""

import sys

import numpy as np
from cuda.bindings import driver

import allocator
from allocator import testing


def check(result):
    error, *values = result
    if error != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(error)
    return values[0] if values else None


def main() -> None:
    arena = allocator.Arena("cuda:0")
    # The arena uses the GPU's primary context, as every framework does.
    check(driver.cuCtxSetCurrent(check(driver.cuDevicePrimaryCtxRetain(0))))
    stream = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    result = np.empty(4, "uint8")
    with arena.allocate(result.nbytes, stream=stream) as buffer:
        check(driver.cuMemsetD8Async(buffer.ptr, 42, buffer.nbytes, stream))
        allocator.copy(result, buffer, stream)
    check(driver.cuStreamDestroy(stream))
    print(result)


if "--simulate" in sys.argv:
    with testing.simulate("cuda") as gpu:
        main()
        assert gpu.hazards == []
else:
    main()
