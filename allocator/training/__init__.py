"""Trains ONNX models and torch modules in one planned slab. It needs the `train` extra."""

from typing import TYPE_CHECKING, Any

try:
    from allocator.training._trainer import Trainer
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        f"allocator.training needs {_error.name}: install the 'train' extra", name=_error.name
    ) from None

from allocator.training._arrays import Arrays
from allocator.training._errors import (
    ProviderUnavailableError,
    TransformerError,
    UnsupportedOperatorError,
)
from allocator.training._explanation import Copy, Explanation, Placement
from allocator.training._graph.graph import Graph
from allocator.training._graph.transformers import Rule, Transformer
from allocator.training._operator import Kernel, Operator, no_gradient
from allocator.training._optimizers import SGD, AdamW
from allocator.training._providers.provider import Provider, Subgraph
from allocator.training._tape import Tape
from allocator.training._tensor import Tensor
from allocator.training._torch.errors import ExportError
from allocator.training._torch.planned.fallback import Fallback, FallbackWarning

if TYPE_CHECKING:
    from allocator.training._torch.planned.module import PlannedModule, Report, report
else:

    def __getattr__(name: str) -> Any:
        """What needs PyTorch is imported when it is first asked for."""
        if name not in ("PlannedModule", "Report", "report"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from allocator.training._torch.planned import module

        return getattr(module, name)


__all__ = [
    "SGD",
    "AdamW",
    "Arrays",
    "Copy",
    "Explanation",
    "ExportError",
    "Fallback",
    "FallbackWarning",
    "Graph",
    "Kernel",
    "Operator",
    "Placement",
    "PlannedModule",
    "Provider",
    "ProviderUnavailableError",
    "Report",
    "Rule",
    "Subgraph",
    "Tape",
    "Tensor",
    "Trainer",
    "Transformer",
    "TransformerError",
    "UnsupportedOperatorError",
    "no_gradient",
    "report",
]
