"""What a graph would lose without a word: hooks, custom gradients and values read into Python."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import is_contiguous_or_false
from torch.nn.modules import module as global_hooks
from torch.overrides import TorchFunctionMode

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
            raise ExportError(
                f"{owner} has the {kind.replace('_', ' ')} hook {_name(hook)}, "
                "which a graph cannot call"
            )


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


class Watcher(TorchFunctionMode):
    """Sees the methods of a tensor that never reach the dispatcher."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("register_hook", "retain_grad", "backward", "grad"):
            hook = f" with the tensor hook {_name(args[-1])}" if name == "register_hook" else ""
            raise ExportError(f"forward calls {name}{hook}, which a graph cannot do")
        if name in ("tolist", "numpy", "__array__"):
            raise reads_values()
        if name in ("__get__", "__set__") and func.__self__ is vars(torch._C.TensorBase)["data"]:
            return args[0].detach() if name == "__get__" else _assign(*args)
        if name == "contiguous" and len(args) == 1 and not kwargs:
            return _contiguous(args[0])
        return func(*args, **(kwargs or {}))


def _contiguous(tensor: Tensor) -> Tensor:
    """PyTorch's own would guard on whether the batch is one, which changes no value."""
    if is_contiguous_or_false(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _assign(tensor: Tensor, data: Tensor) -> None:
    if (tensor.shape, tensor.dtype) != (data.shape, data.dtype):
        raise ExportError("forward changes a tensor's shape or type by assigning to .data")
    tensor.detach().copy_(data.detach())
