"""A step as one node of PyTorch's autograd graph."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from allocator.training._torch.planned.fallback import Obstacle
from allocator.training._torch.planned.step import Step
from allocator.training._torch.planned.watch import kind_of


def record(
    step: Step,
    tensors: Sequence[Tensor],
    outputs: Sequence[Tensor],
    lock: threading.RLock,
    report: Callable[[Obstacle], None],
) -> Sequence[Tensor]:
    """The outputs of a forward pass that has run, with the step's backward pass behind them.

    `report` hears of a backward pass that needs PyTorch, and may forbid it.
    """
    if step.request.wanted:
        return Planned.apply(step, outputs, lock, report, *tensors)  # type: ignore[no-untyped-call, no-any-return]
    return outputs


class Planned(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        step: Step,
        outputs: Sequence[Tensor],
        lock: threading.RLock,
        report: Callable[[Obstacle], None],
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        saved = [step.before.get(at, x) for at, x in enumerate(tensors)]
        ctx.step, ctx.lock, ctx.report, ctx.is_first = step, lock, report, True
        ctx.kinds = [kind_of(x)[:3] for x in saved]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        named = zip(step.request.outputs, outputs, strict=True)
        ctx.mark_non_differentiable(*(x for n, x in named if n not in step.capture.differentiable))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        step: Step = ctx.step
        tensors = ctx.saved_tensors  # raises if one has been changed in place
        if [kind_of(x)[:3] for x in tensors] != ctx.kinds:
            raise RuntimeError("a weight has changed its shape, type or device since forward")
        named = zip(step.request.outputs, given, strict=True)
        seeds = {name: seed for name, seed in named if seed is not None}
        gradients: Sequence[Tensor | None] = [None] * len(tensors)
        with ctx.lock:
            if seeds and torch.is_grad_enabled():
                gradients = _differentiable_gradients(step, tensors, seeds, ctx.report)
            elif seeds:
                gradients = step.backward(tensors, seeds)
                if ctx.is_first:
                    step.capture.seeds, ctx.is_first = tuple(seeds), False
        pairs = zip(gradients, tensors, strict=True)
        return (None,) * 4 + tuple(None if dx is None else dx.to(x.device) for dx, x in pairs)


def _differentiable_gradients(
    step: Step,
    tensors: Sequence[Tensor],
    seeds: Mapping[str, Tensor],
    report: Callable[[Obstacle], None],
) -> Sequence[Tensor | None]:
    """For `create_graph=True`: PyTorch runs forward again, and differentiates that."""
    capture = step.capture
    if capture.has_dropout or not capture.watch.holds():
        why = "its dropout masks" if capture.has_dropout else "it after the module has changed"
        raise RuntimeError(
            f"create_graph=True needs PyTorch to repeat the forward pass, and it cannot repeat "
            f"{why}; call the module that PlannedModule was given for this loss"
        )
    report(Obstacle("operator", "a plan's backward pass has no gradient, which create_graph needs"))
    # An alias for each use, or a tensor that is passed twice would get its whole gradient twice.
    aliases = [x.clone() if at in step.before else x.view_as(x) for at, x in enumerate(tensors)]
    outputs = dict(zip(step.request.outputs, capture.in_pytorch(aliases)[0], strict=True))
    return gradients_in_pytorch(outputs, seeds, aliases, create_graph=True)


def gradients_in_pytorch(
    outputs: Mapping[str, Tensor],
    seeds: Mapping[str, Tensor],
    tensors: Sequence[Tensor],
    create_graph: bool = False,
) -> list[Tensor | None]:
    names = [name for name in seeds if outputs[name].requires_grad]
    if not names:
        return [None] * len(tensors)
    found = iter(
        torch.autograd.grad(
            [outputs[name] for name in names],
            [x for x in tensors if x.requires_grad],
            [seeds[name] for name in names],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(found) if x.requires_grad else None for x in tensors]
