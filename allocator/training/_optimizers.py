"""The optimizers, and the nodes through which a step applies one."""

import abc
import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from allocator._device import Device
from allocator.training._graph.graph import Graph
from allocator.training._graph.values import dtype_of, shape_of
from allocator.training._tensor import Port

COEFFICIENTS = Port("setting", "coefficients")
COEFFICIENT_COUNT = 8
#: The state in which gradients accumulate.
TOTAL = "gradient"


def require_number(name: str, value: Any, low: float = 0, below: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is a number, not {value!r:.60}")
    if not low <= float(value) < below:
        bounds = f"at least {low}" + (f" and below {below}" if below < math.inf else ", and finite")
        raise ValueError(f"{name} must be {bounds}, not {value}")


@dataclass(slots=True)
class Optimizer(abc.ABC):
    """Only settings: the state is the trainer's. They may be changed between steps."""

    lr: float
    _operator: ClassVar[str]

    def __post_init__(self) -> None:
        self._coefficients(1)

    @abc.abstractmethod
    def _slots(self) -> tuple[str, ...]:
        """What it keeps for each parameter."""

    @abc.abstractmethod
    def _coefficients(self, update: int) -> list[float]:
        """For the update of that number, from 1, as src/kernels/kernels.h lists them."""

    def _settings(self) -> dict[str, Any]:
        return {name: np.asarray(v).tolist() for name, v in dataclasses.asdict(self).items()}


@dataclass(slots=True)
class SGD(Optimizer):
    """Equal to `torch.optim.SGD`."""

    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    _operator = "allocator.SGD"

    def _slots(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def _coefficients(self, update: int) -> list[float]:
        for name in "lr", "momentum", "dampening", "weight_decay":
            require_number(name, getattr(self, name))
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError("nesterov needs momentum, and no dampening")
        intake = 1 if update == 1 else 1 - self.dampening
        shares = (1, self.momentum) if self.nesterov else (0, 1)
        return [self.lr, self.weight_decay, self.momentum, intake, *shares]


@dataclass(slots=True)
class AdamW(Optimizer):
    """Equal to `torch.optim.AdamW`."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    _operator = "allocator.AdamW"

    def _slots(self) -> tuple[str, ...]:
        return "mean", "square"

    def _coefficients(self, update: int) -> list[float]:
        for name in "lr", "eps", "weight_decay":
            require_number(name, getattr(self, name))
        first, second = self.betas
        for beta in first, second:
            require_number("each of betas", beta, below=1)
        corrected = self.lr / (1 - first**update), 1 / math.sqrt(1 - second**update)
        decay = 1 - self.lr * self.weight_decay
        return [decay, 1 - first, second, 1 - second, *corrected, self.eps]


def state_port(slot: str, parameter: str) -> Port:
    return Port("state", f"{slot}/{parameter}")


@dataclass(frozen=True)
class Update:
    """What one kind of step does with its gradients."""

    #: The optimizer's operator; None in a step that only accumulates.
    operator: str | None
    slots: tuple[str, ...]
    clip_norm: float | None
    accumulate: int
    device: Device

    def __call__(self, graph: Graph, gradients: Mapping[str, ir.Value]) -> None:
        def state(slot: str, name: str) -> ir.Value:
            kind = shape_of(gradients[name]), dtype_of(gradients[name])
            return graph._input(state_port(slot, name), *kind, self.device)

        if not gradients:
            raise ValueError("the loss depends on no trainable parameter")
        if self.accumulate > 1:
            for name, gradient in gradients.items():
                graph.origin, share = name, 1 / self.accumulate
                graph.add_many("allocator.Accumulate", state(TOTAL, name), gradient, share=share)
            gradients = {name: state(TOTAL, name) for name in gradients}
        if self.operator is None:
            return
        scale = None if self.clip_norm is None else self._clipping(graph, gradients, self.clip_norm)
        coefficients = graph._input(COEFFICIENTS, (COEFFICIENT_COUNT,), np.dtype(np.float32))
        for name, gradient in gradients.items():
            graph.origin, weight = name, graph._inputs[Port("weight", name)][0]
            kept = (state(slot, name) for slot in self.slots)
            graph.add_many(self.operator, gradient, coefficients, scale, weight, *kept)
            if self.accumulate > 1:
                graph.add_many("allocator.Clear", gradient)

    @staticmethod
    def _clipping(graph: Graph, gradients: Mapping[str, ir.Value], most: float) -> ir.Value:
        """The factor that `torch.nn.utils.clip_grad_norm_` would apply."""
        graph.origin = "clip_norm"
        squares = [graph.add("allocator.SumOfSquares", each) for each in gradients.values()]
        norm = graph.add("Sqrt", functools.reduce(functools.partial(graph.add, "Add"), squares))
        return graph.add("Min", graph.add("Div", float(most), graph.add("Add", norm, 1e-6)), 1)
