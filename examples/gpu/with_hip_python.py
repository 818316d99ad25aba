"""Our buffers with hip-python's streams and calls. Pass --simulate if there is no GPU."""

import sys

import numpy as np

import allocator
from allocator import testing


def main() -> None:
    from hip import hip  # which loads the driver, so a simulation must have begun

    error, stream = hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking)
    assert error == hip.hipError_t.hipSuccess
    result = np.empty(4, "uint8")
    with allocator.Arena("rocm:0").allocate(result.nbytes, stream=stream) as buffer:
        assert hip.hipMemsetD8Async(buffer.ptr, 42, buffer.nbytes, stream) == (error,)
        allocator.copy(result, buffer, stream)
    hip.hipStreamDestroy(stream)
    print(result)


if "--simulate" in sys.argv:
    with testing.simulate("rocm") as gpu:
        main()
        assert gpu.hazards == []
else:
    main()
