"""Checking what a caller feeds against what the model declares, and converting it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from allocator.training._tensor import Array, DType


def to_array(name: str, given: Any) -> Array:
    if hasattr(given, "detach"):
        given = given.detach().cpu()
    try:
        array = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise ValueError(f"input {name!r} is not an array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"input {name!r} must hold real numbers, not {array.dtype}")
    return array


def converted(name: str, array: Array, dtype: DType) -> Array:
    """Contiguous, and of that type. A conversion may round, but may not change a number."""
    if array.dtype != dtype:
        if array.dtype.kind == "f" and dtype.kind != "f":
            raise TypeError(f"input {name!r} must be {dtype}, not {array.dtype}")
        with np.errstate(over="ignore"):
            result = array.astype(dtype, order="C")
        lost = np.isinf(result) & np.isfinite(array) if dtype.kind == "f" else result != array
        if lost.any():
            raise ValueError(f"input {name!r} must be {dtype}, which cannot hold {array[lost][0]}")
        return result
    if array.flags.c_contiguous and array.flags.aligned:
        return array
    return array.copy()


def read_feeds(
    declared: Mapping[str, ir.Value], feeds: Mapping[str, Any], extra: Mapping[str, DType]
) -> dict[str, Array]:
    """`extra` are feeds beyond the model's own, of any shape."""
    expected = [*declared, *extra]
    missing = [name for name in expected if name not in feeds]
    if missing or len(feeds) != len(expected):
        unknown = [name for name in feeds if name not in expected]
        faults = [f"input {name!r} is missing" for name in missing]
        faults += [f"input {name!r} is unknown" for name in unknown]
        raise ValueError(f"{', '.join(faults)}: the model takes {expected}")
    arrays = {name: to_array(name, feeds[name]) for name in expected}
    symbols: dict[str, tuple[str, int]] = {}
    for name, value in declared.items():
        assert value.dtype is not None
        _check_shape(name, arrays[name], value.shape, symbols)
        arrays[name] = converted(name, arrays[name], value.dtype.numpy())
    return arrays | {name: converted(name, arrays[name], dtype) for name, dtype in extra.items()}


def _check_shape(
    name: str, array: Array, declared: ir.Shape | None, symbols: dict[str, tuple[str, int]]
) -> None:
    if declared is None:
        return
    pairs = list(zip(declared.dims, array.shape, strict=False))
    if len(declared) != array.ndim or any(isinstance(d, int) and 0 <= d != n for d, n in pairs):
        raise ValueError(f"input {name!r} has shape {array.shape}, but the model takes {declared}")
    for dimension, length in pairs:
        if not isinstance(dimension, int) and dimension.value not in (None, "", "?"):
            other, known = symbols.setdefault(str(dimension.value), (name, length))
            if known != length:
                raise ValueError(
                    f"input {name!r} of shape {array.shape} has {dimension} = {length}, "
                    f"but input {other!r} has {known}"
                )
