"""PyTorch: the storage of every CPU tensor."""

import os
from pathlib import Path
from types import ModuleType

from allocator.hooks import _native

OLDEST, NEWEST = (2, 4), (2, 14)


def attach(_torch: ModuleType) -> None:
    # Wheels, conda and distributions each keep the library elsewhere; the loader knows where.
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        path = Path(os.fsdecode(line.split(maxsplit=5)[-1]))
        if path.name.startswith("libc10.so"):
            return _native.attach_torch(str(path))
    raise RuntimeError("libc10.so is not loaded")
