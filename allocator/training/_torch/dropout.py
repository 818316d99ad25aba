"""The dropout rates of a graph and of eager PyTorch. Their masks differ, so results cannot show
that a dropout went missing, but these two lists can."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from allocator.training._torch.quiet import quiet
from allocator.training._torch.state import Snapshot

_DIGITS = 6  # a graph holds its rates in float32


def graph_rates(model: ir.Model) -> list[float]:
    """The rate of each active Dropout of an exported graph, sorted."""
    rates = []
    for node in model.graph:
        if node.op_type == "Dropout":
            ratio, training = (_constant(value) for value in node.inputs[1:])
            if training:
                rates.append(round(ratio, _DIGITS))
    return sorted(rates)


def _constant(value: ir.Value | None) -> float:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if tensor is None:
        raise ValueError(f"the Dropout input {value} is not a constant")
    return float(tensor.numpy())


def eager_rates(
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    forward: Callable[..., Any] | None = None,
) -> list[float]:
    """The rate of each mask that a real call draws, sorted. Buffers and random state are kept."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    devices = {parameter.get_device() for parameter in module.parameters() if parameter.is_cuda}
    try:
        with quiet(), Snapshot(module).restored(), torch.random.fork_rng(devices), _Spy() as spy:
            (forward or type(module).forward)(module, *args, **kwargs)
    finally:
        for buffer, saved in buffers:
            buffer.data.copy_(saved)
    return sorted(round(rate, _DIGITS) for rate in spy.rates if rate > 0)


class _Spy(TorchDispatchMode):
    """Watches the kernels that draw masks, below every spelling of dropout."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rates: list[float] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        names = [argument.name for argument in func._schema.arguments]
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        if func is torch.ops.aten.bernoulli_.float:
            self.rates.append(1 - given.get("p", 0.5))
        elif func is torch.ops.aten.native_dropout.default and given["train"] is not False:
            self.rates.append(given["p"])
        elif "dropout_p" in given:
            self.rates.append(given["dropout_p"])
        return func(*args, **(kwargs or {}))
