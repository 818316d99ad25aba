"""Element types, shapes and strides: how a buffer's bytes are read."""

import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple, SupportsIndex

from allocator._sizes import LARGEST

MOST_DIMENSIONS = 64


class Element(NamedTuple):
    name: str
    #: DLPack's DLDataTypeCode.
    code: int
    size: int
    #: The buffer protocol's code for the type, if it has one.
    format: bytes | None


_ELEMENTS = (
    Element("bool", 6, 1, b"?"),
    Element("int8", 0, 1, b"b"),
    Element("int16", 0, 2, b"h"),
    Element("int32", 0, 4, b"i"),
    Element("int64", 0, 8, b"l"),
    Element("uint8", 1, 1, b"B"),
    Element("uint16", 1, 2, b"H"),
    Element("uint32", 1, 4, b"I"),
    Element("uint64", 1, 8, b"L"),
    Element("float16", 2, 2, b"e"),
    Element("float32", 2, 4, b"f"),
    Element("float64", 2, 8, b"d"),
    Element("bfloat16", 4, 2, None),
    Element("float8_e4m3fn", 10, 1, None),
    Element("float8_e5m2", 12, 1, None),
    Element("complex64", 5, 8, b"Zf"),
    Element("complex128", 5, 16, b"Zd"),
)
_BY_NAME = {element.name: element for element in _ELEMENTS}
_BY_DLPACK = {(element.code, 8 * element.size, 1): element for element in _ELEMENTS}


def element_named(dtype: Any) -> Element:
    """From a name, a PyTorch dtype, or whatever NumPy takes for one."""
    element = _BY_NAME.get(str(dtype).removeprefix("torch."))
    if element is None and dtype is not None:
        import numpy as np

        element = _BY_NAME.get(str(np.dtype(dtype)))  # A swapped byte order has no plain name.
    if element is None:
        raise TypeError(f"a buffer cannot hold dtype {dtype!r}; use one of {', '.join(_BY_NAME)}")
    return element


def element_of_dlpack(code: int, bits: int, lanes: int) -> Element:
    if element := _BY_DLPACK.get((code, bits, lanes)):
        return element
    raise BufferError(f"a buffer cannot hold DLPack type {code} of {bits} bits and {lanes} lanes")


class Layout(NamedTuple):
    element: Element
    shape: tuple[int, ...]
    #: Strides count elements, not bytes.
    strides: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element.size

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * self.element.size for stride in self.strides)

    @property
    def is_dense(self) -> bool:
        """In row-major order, with no gaps."""
        expected = dense(self.element, self.shape).strides
        steps = zip(self.shape, self.strides, expected, strict=True)
        return 0 in self.shape or all(length == 1 or a == b for length, a, b in steps)

    @property
    def transposed(self) -> "Layout":
        return Layout(self.element, self.shape[::-1], self.strides[::-1])

    @property
    def extent(self) -> tuple[int, int]:
        """The offsets between which all its bytes lie."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(n - 1) * step for n, step in zip(self.shape, self.byte_strides, strict=True)]
        below, above = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return below, above + self.element.size


def dense(element: Element, shape: tuple[int, ...]) -> Layout:
    lengths = [max(length, 1) for length in shape]
    return Layout(element, shape, tuple(math.prod(lengths[i + 1 :]) for i in range(len(shape))))


def of_bytes(count: int) -> Layout:
    return Layout(_BY_NAME["uint8"], (count,), (1,))


def fit(
    element: Element, shape: SupportsIndex | Iterable[SupportsIndex] | None, available: int
) -> Layout:
    """A dense layout within `available` bytes. One length may be -1, to take them all."""
    given = shape if isinstance(shape, Iterable) else [-1 if shape is None else shape]
    lengths = tuple(map(operator.index, given))
    if len(lengths) > MOST_DIMENSIONS:
        raise ValueError(f"a shape has at most {MOST_DIMENSIONS} dimensions, not {len(lengths)}")
    if math.prod(max(abs(length), 1) for length in lengths) * element.size > LARGEST:
        raise ValueError("the shape is too large: its size overflows")
    if lengths.count(-1) > 1 or any(length < -1 for length in lengths):
        raise ValueError(f"shape {lengths} has a negative length; only one may be -1")
    if -1 in lengths:
        row = -math.prod(lengths) * element.size
        if row == 0 or available % row:
            raise ValueError(f"{available} bytes do not divide into {element.name} {lengths}")
        lengths = tuple(available // row if length == -1 else length for length in lengths)
    layout = dense(element, lengths)
    if layout.nbytes > available:
        raise ValueError(
            f"{element.name} {lengths} needs {layout.nbytes} bytes, but the buffer has {available}"
        )
    return layout
