"""Converts what callers pass to arrays of 64-bit integers, with nothing rounded or wrapped."""

import numbers
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from allocator.planning._native import MOST_BUFFERS

Integers: TypeAlias = npt.NDArray[np.int64]


def to_integers(values: Any, name: str, missing: int | None = None) -> Integers:
    """Returns a read-only copy. None stands for `missing`, where that is allowed."""
    if not hasattr(values, "__len__") or isinstance(values, (str, bytes, dict, set)):
        raise TypeError(f"{name} has a whole number for each buffer, not {values!r:.60}")
    if getattr(values, "ndim", 1):
        check_count(len(values), name)
    return _converted(values, name, missing)


def to_table(table: npt.NDArray[Any], name: str) -> Integers:
    check_count(len(table), name)
    return _converted(table.ravel(), name, None).reshape(table.shape)


def check_count(count: int, name: str) -> None:
    if count > MOST_BUFFERS:
        raise ValueError(
            f"{name} has {count:,} entries, but a problem has at most {MOST_BUFFERS:,}"
        )


def _converted(values: Any, name: str, missing: int | None) -> Integers:
    try:
        array = np.array(values)
    except ValueError:  # NumPy refuses rows of different lengths.
        array = np.array(values, object)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one dimension, not the shape {array.shape}")
    if array.dtype.kind != "i":
        # Items are converted singly, since NumPy makes floats of a list with a huge integer in it.
        items = values if isinstance(values, (list, tuple)) else array.tolist()
        whole = [to_integer(item, name, row, missing) for row, item in enumerate(items)]
        array = np.array(whole, np.int64)
    return frozen(array.astype(np.int64, copy=False))


def to_integer(value: Any, name: str, row: int, missing: int | None = None) -> int:
    if value is None and missing is not None:
        return missing
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"buffer #{row}: {name} is a whole number, not {value!r:.60}")
    number: Any = value
    if not -(2**63) <= number < 2**63 and number == number:
        raise ValueError(f"buffer #{row}: {name} does not fit in 64 bits")
    if number % 1 != 0:
        raise ValueError(f"buffer #{row}: {name} ({value}) is not a whole number")
    return int(number)


def frozen(array: Integers) -> Integers:
    array.flags.writeable = False
    return array
