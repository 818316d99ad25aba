"""What lasts from step to step: weights, the optimizer's state, and the settings of one step."""

import functools
import math
import struct
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from allocator._arena import Arena
from allocator._buffer import Buffer
from allocator._copy import copy
from allocator._device import Device, device_for
from allocator._memory_type import MemoryType
from allocator.training._graph.graph import RANDOM_KEY
from allocator.training._graph.values import kind_of
from allocator.training._program.transfers import is_on_host
from allocator.training._storage import read_into
from allocator.training._tensor import Array, DType, Port, Shape
from allocator.training._update import COEFFICIENT_COUNT, COEFFICIENTS

_KEY_BYTES, _MASK = 8, (1 << 64) - 1


class Tensors:
    """Arrays in an arena, by port."""

    def __init__(self, arena: Callable[[], Arena]) -> None:
        self._arena = arena
        self._buffers: dict[Port, Buffer] = {}
        self.kinds: dict[Port, tuple[Shape, DType]] = {}
        self.addresses: dict[Port, int] = {}

    def __contains__(self, port: Port) -> bool:
        return port in self._buffers

    def add(
        self, port: Port, shape: Shape, dtype: DType, contents: ir.TensorProtocol | None
    ) -> None:
        """Zeros, without contents."""
        nbytes = math.prod(shape) * dtype.itemsize
        buffer = self._arena().allocate(nbytes, zeroed=contents is None)
        if contents is not None:
            _fill(buffer, contents)
        self.adopt(port, shape, dtype, buffer)

    def adopt(self, port: Port, shape: Shape, dtype: DType, buffer: Buffer) -> None:
        self._buffers[port], self.addresses[port] = buffer, buffer.ptr
        self.kinds[port] = shape, dtype

    def remove(self, port: Port) -> None:
        del self._buffers[port], self.addresses[port], self.kinds[port]

    def write(self, port: Port, contents: ir.TensorProtocol) -> None:
        _fill(self._buffers[port], contents)

    def read(self, port: Port) -> Array:
        """A copy."""
        array = np.empty(*self.kinds[port])
        copy(array, self._buffers[port])
        return array

    def lazily(self, port: Port, name: str) -> ir.TensorProtocol:
        """Reads it when asked, with no copy on the host."""
        # Weakly: a graph is full of cycles, and must not keep the weights until it is collected.
        (shape, dtype), owner = self.kinds[port], weakref.proxy(self)

        def fetch() -> ir.TensorProtocol:
            buffer = owner._buffers[port]
            array = _view(buffer, shape, dtype) if is_on_host(buffer.device) else owner.read(port)
            return ir.Tensor(array, name=name)

        kind = ir.DataType.from_numpy(dtype)
        return ir.LazyTensor(fetch, kind, ir.Shape(shape), name=name)


def _view(buffer: Buffer, shape: Shape, dtype: DType) -> Array:
    return np.asarray(buffer.view(dtype, shape))


def _fill(buffer: Buffer, contents: ir.TensorProtocol) -> None:
    kind = kind_of(contents)
    if is_on_host(buffer.device):
        read_into(contents, _view(buffer, *kind))
    else:
        read_into(contents, staged := np.empty(*kind))
        copy(buffer, staged)


class Settings:
    """The few numbers that the host writes before each step, whatever the device is still doing."""

    def __init__(self, device: Device, arena_on: Callable[[Device], Arena]) -> None:
        self._device, self._arena_on = device, arena_on

    def write(self, seed: int, step: int, coefficients: Sequence[float] = ()) -> dict[Port, int]:
        """Returns their addresses."""
        layout = f"Q{len(coefficients)}f"
        struct.pack_into(
            layout, self._buffer, 0, _scrambled(_scrambled(seed) + step), *coefficients
        )
        return {RANDOM_KEY: self._buffer.ptr, COEFFICIENTS: self._buffer.ptr + _KEY_BYTES}

    @functools.cached_property
    def _buffer(self) -> Buffer:
        host = device_for(self._device.kind, MemoryType.CPU_INPUT, self._device.index)
        return self._arena_on(host).allocate(_KEY_BYTES + 4 * COEFFICIENT_COUNT, zeroed=True)


def _scrambled(number: int) -> int:
    """SplitMix64."""
    number = (number + 0x9E3779B97F4A7C15) & _MASK
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        number = (number ^ number >> shift) * factor & _MASK
    return number ^ number >> 31
