"""Leads other people's libraries to the simulator."""

import ctypes
import os

from allocator.testing._library import ALIASES, PATH, SONAMES, check_vendor


def stand_in_for_missing_driver(vendor: str) -> None:
    """Has the driver's names lead to the simulator, as the loader looks at loaded sonames first."""
    if not has_real_driver(vendor):
        for name in SONAMES[vendor]:
            ctypes.CDLL(str(ALIASES / name))


def has_real_driver(vendor: str) -> bool:
    return any(map(_loads_real_driver, SONAMES[vendor]))


def _loads_real_driver(name: str) -> bool:
    try:
        return not hasattr(ctypes.CDLL(name), "allocator_simulator_open")
    except OSError:
        return False


def client_environment(vendor: str) -> dict[str, str]:
    """The variables that put a new process's PyTorch ("cuda") or CuPy ("rocm") on the simulator.

    They hide any real driver from that process, which must still call `simulate`.
    """
    check_vendor(vendor)
    first = {"LD_LIBRARY_PATH": ALIASES}
    # CuPy's ROCm build has functions of its own named as in CUDA's runtime, which this would hide.
    if vendor == "cuda":
        first["LD_PRELOAD"] = PATH
    return {
        name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))
        for name, path in first.items()
    }
