"""One memory layer for a whole machine-learning process. Importing it imports no framework."""

import importlib as _importlib
import typing as _typing

try:
    from allocator import hooks
except ImportError as _error:
    if "_native" not in str(_error):
        raise
    raise ImportError(
        f"{__path__[0]} holds allocator's sources, which are not built: start Python from another "
        "folder, or install with `pip install --editable .`"
    ) from None

from allocator._errors import DeviceError, DeviceUnavailableError, MisuseError, OutOfMemoryError
from allocator._paths import get_cmake_dir, get_include, get_library_dir
from allocator.hooks import install, is_out_of_memory, uninstall, using

# A program that is only hooked needs none of these, and they would cost it most of a MiB.
if _typing.TYPE_CHECKING:
    from allocator._arena import Arena, default_arena, staging_arena
    from allocator._buffer import Buffer, from_dlpack
    from allocator._copy import copy
    from allocator._device import Device, device_for
    from allocator._memory_type import MemoryType
    from allocator._stats import Stats, Usage
else:
    _LOADED_ON_FIRST_USE = {
        "_arena": ("Arena", "default_arena", "staging_arena"),
        "_buffer": ("Buffer", "from_dlpack"),
        "_copy": ("copy",),
        "_device": ("Device", "device_for"),
        "_memory_type": ("MemoryType",),
        "_stats": ("Stats", "Usage"),
    }

    def __getattr__(name: str) -> object:
        for home, names in _LOADED_ON_FIRST_USE.items():
            if name in names:
                module = _importlib.import_module(f"allocator.{home}")
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'allocator' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__: str = hooks._native.library_version()

__all__ = [
    "Arena",
    "Buffer",
    "Device",
    "DeviceError",
    "DeviceUnavailableError",
    "MemoryType",
    "MisuseError",
    "OutOfMemoryError",
    "Stats",
    "Usage",
    "copy",
    "default_arena",
    "device_for",
    "from_dlpack",
    "get_cmake_dir",
    "get_include",
    "get_library_dir",
    "hooks",
    "install",
    "is_out_of_memory",
    "staging_arena",
    "uninstall",
    "using",
]
