"""Trains ONNX models and torch modules in one planned slab. It needs the `train` extra."""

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
from allocator.training._explanation import Explanation
from allocator.training._graph.graph import Graph
from allocator.training._graph.transformers import Rule, Transformer
from allocator.training._operator import Kernel, Operator, no_gradient
from allocator.training._optimizers import SGD, AdamW
from allocator.training._providers.provider import Provider, Subgraph
from allocator.training._tape import Tape
from allocator.training._tensor import Tensor

__all__ = [
    "SGD",
    "AdamW",
    "Arrays",
    "Explanation",
    "Graph",
    "Kernel",
    "Operator",
    "Provider",
    "ProviderUnavailableError",
    "Rule",
    "Subgraph",
    "Tape",
    "Tensor",
    "Trainer",
    "Transformer",
    "TransformerError",
    "UnsupportedOperatorError",
    "no_gradient",
]
