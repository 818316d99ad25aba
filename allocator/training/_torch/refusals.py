"""What a graph would lose without a word: hooks, custom gradients and values read into Python."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as global_hooks

from allocator.training._torch.errors import ExportError

_HOOKS = ("forward_pre", "forward", "backward_pre", "backward")


def refuse_hooks(module: nn.Module, *, own_hooks_run: bool) -> None:
    """Raises if there is a hook that steps of the graph would not call."""
    for kind in _HOOKS:
        _refuse(getattr(global_hooks, f"_global_{kind}_hooks"), kind, "every module")
        for name, child in module.named_modules():
            if child is not module or not own_hooks_run:
                _refuse(getattr(child, f"_{kind}_hooks"), kind, name or type(module).__name__)
    for name, parameter in module.named_parameters():
        _refuse(parameter._backward_hooks or {}, "tensor", name)


def _refuse(hooks: dict[int, Any], kind: str, owner: str) -> None:
    for hook in hooks.values():
        # Hugging Face collects hidden states through hooks whose only effect is on the result.
        if not (getattr(hook, "__module__", None) or "").startswith("transformers."):
            raise uncalled_hook(owner, kind.replace("_", " "), hook)


def uncalled_hook(owner: str, kind: str, hook: Any) -> ExportError:
    return ExportError(f"{owner} has the {kind} hook {_name(hook)}, which a graph cannot call")


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def refuse_custom_function() -> None:
    """Raises if the caller runs inside a `torch.autograd.Function`."""
    apply = inspect.unwrap(vars(torch.autograd.Function)["apply"].__func__).__code__
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is apply:
            raise ExportError(
                f"forward calls the custom autograd function {_name(frame.f_locals['cls'])}, "
                "whose backward a graph cannot hold"
            )
        frame = frame.f_back


def reads_values() -> ExportError:
    return ExportError("forward reads a tensor's values into Python, as item() or `if tensor` do")
