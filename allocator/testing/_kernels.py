"""Python functions that wait in a stream's queue."""

import ctypes
import gc
import itertools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt


class Kernels:
    """Keeps each function until its turn, and its exception until someone can catch it."""

    def __init__(self) -> None:
        self._queued: dict[int, tuple[Callable[..., object], Sequence[int], int]] = {}
        self._keys = itertools.count()
        self._errors: list[BaseException] = []
        signature = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p))
        self.callback = signature(self._run)

    def add(self, function: Callable[..., object], sizes: Sequence[int], reads: int) -> int:
        key = next(self._keys)
        self._queued[key] = function, sizes, reads
        return key

    def discard(self, key: int) -> None:
        self._queued.pop(key, None)

    def clear(self) -> None:
        self._queued.clear()

    def raise_error(self) -> None:
        errors, self._errors = self._errors, []
        if errors:
            raise errors[0]

    def _run(self, key: int, addresses: Any) -> None:
        # This may run within an arena's call to the driver, where freeing a buffer would deadlock.
        collecting = gc.isenabled()
        gc.disable()
        try:
            function, sizes, reads = self._queued.pop(key)
            function(*(_view(addresses[i], size, i >= reads) for i, size in enumerate(sizes)))
        except BaseException as error:
            # Its traceback's views must not be looked at once their memory is gone.
            traceback.clear_frames(error.__traceback__)
            self._errors.append(error)
        finally:
            if collecting:
                gc.enable()


def _view(address: int | None, size: int, writeable: bool) -> npt.NDArray[np.uint8]:
    memory: Any = (ctypes.c_ubyte * size).from_address(address) if address else bytearray()
    view = np.frombuffer(memory, np.uint8)
    view.flags.writeable = writeable
    return view
