"""malloc: the large requests of every library, through a library that `allocator run` preloads."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from allocator.hooks import _native

#: malloc has no version to check.
OLDEST: tuple[int, ...] = ()
NEWEST: tuple[int, ...] = ()

_LIBRARY = "liballocator_preload.so"


def attach(_module: ModuleType) -> None:
    _native.attach_malloc()


def obstacle() -> str | None:
    """A running process may hold the system's `free` anywhere, and pass our blocks to it."""
    return None if _native.is_preloaded() else "only `allocator run` can serve it"


def preloading(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that put our library before the malloc that a process would have."""
    others = environment.get("LD_PRELOAD", "")
    # A sanitizer must come first and see every block.
    if _LIBRARY in others or re.search(r"[ahlmt]san\b", others):
        return {}
    folder = Path(__file__).resolve().parents[1] / "lib"
    if " " not in str(folder):
        return {"LD_PRELOAD": f"{folder / _LIBRARY} {others}".strip()}
    # The loader splits this variable at spaces, but not its search path.
    search_path = filter(None, [environment.get("LD_LIBRARY_PATH"), str(folder)])
    return {
        "LD_PRELOAD": f"{_LIBRARY} {others}".strip(),
        "LD_LIBRARY_PATH": os.pathsep.join(search_path),
    }
