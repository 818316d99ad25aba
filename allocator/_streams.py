"""Other libraries' streams."""

import operator
from typing import Any, NamedTuple, SupportsIndex, SupportsInt


class Stream(NamedTuple):
    handle: int
    #: An object that keeps the stream in existence for as long as it is held, or None.
    keeper: object = None


def read_stream(stream: Any) -> Stream:
    """From None, a handle, or a stream of CuPy, PyTorch, cuda-bindings or hip-python."""
    handle: int | None
    keeper = None
    if stream is None:
        handle = 0
    elif type(stream).__module__.partition(".")[0] in ("torch", "cupy"):
        handle, keeper = getattr(stream, "cuda_stream", getattr(stream, "ptr", None)), stream
        if "External" in type(stream).__name__:
            keeper = None
    elif (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        _, handle = protocol() if callable(protocol) else protocol
    elif isinstance(stream, (SupportsIndex, SupportsInt)) and not isinstance(stream, (bool, float)):
        handle = int(stream)
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", None))
    if handle is None or not 0 <= operator.index(handle) < 2**63:
        raise TypeError(f"a stream is None, its handle or a library's stream, not {stream!r:.60}")
    return Stream(handle, keeper)
