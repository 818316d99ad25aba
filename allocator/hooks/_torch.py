"""PyTorch: the storage of every CPU tensor."""

from types import ModuleType

from allocator.hooks import _native
from allocator.hooks._imports import loaded_library

OLDEST, NEWEST = (2, 4), (2, 14)


def attach(_torch: ModuleType) -> None:
    _native.attach_torch(loaded_library("libc10.so"))
