"""Finding a graph's own loss, or adding one to a graph that only infers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from allocator.training._feeds import to_array
from allocator.training._graph.graph import Graph
from allocator.training._graph.model import Model
from allocator.training._graph.request import LOSS
from allocator.training._graph.values import dtype_of, shape_of
from allocator.training._ops.matrices import as_rows
from allocator.training._tensor import DType

#: The feed that a built-in loss compares the output with.
TARGET = "target"
IGNORED_LABEL = -100
KINDS = ("cross_entropy", "mse")


@dataclass(frozen=True)
class Loss:
    kind: str | None
    output: str | None
    #: Decides where the shapes of scores and labels would fit either way.
    classes_last: bool = False

    @classmethod
    def named(cls, kind: str | None) -> "Loss":
        if kind is not None and kind not in KINDS:
            raise ValueError(f"unknown loss {kind!r:.60}: expected 'cross_entropy', 'mse' or None")
        return cls(kind, None)

    @classmethod
    def of(cls, model: Model, kind: str | None, output: str | None) -> "Loss":
        if output is not None and output not in model.outputs:
            raise ValueError(f"the model has no output {output!r}, only {list(model.outputs)}")
        if kind is None:
            return cls(None, output)
        if TARGET in model.feeds or LOSS in model.outputs:
            raise ValueError(
                f"the model has its own {TARGET!r} or {LOSS!r}; if it computes its loss, "
                "pass loss=None"
            )
        if not model.outputs:
            raise ValueError("the model has no outputs")
        output = output or next(iter(model.outputs))
        declared = model.outputs[output].shape or ()
        fixed = [isinstance(length, int) for length in declared]
        return cls(kind, output, classes_last=len(fixed) > 2 and fixed[-1] and not fixed[1])

    def target_type(self, target: Any) -> DType:
        """Cross-entropy takes labels, or each class's probability."""
        given = target.dtype if hasattr(target, "dtype") else to_array(TARGET, target).dtype
        is_labels = self.kind == "cross_entropy" and "float" not in str(given)
        return np.dtype(np.int64 if is_labels else np.float32)

    def __call__(
        self, graph: Graph, outputs: Mapping[str, ir.Value], feeds: Mapping[str, ir.Value]
    ) -> ir.Value:
        if self.kind is None:
            return self._own(outputs)
        assert self.output is not None
        scores, target = outputs[self.output], feeds[TARGET]
        if dtype_of(scores).kind != "f":
            raise ValueError(
                f"a loss needs scores, but the output {self.output!r} is {scores.dtype}"
            )
        build = self._squared_error if self.kind == "mse" else self._cross_entropy
        if (loss := build(graph, scores, target)) is None:
            raise ValueError(
                f"input {TARGET!r} of {dtype_of(target)}{list(shape_of(target))} does not fit "
                f"the output {self.output!r} of shape {shape_of(scores)}, for {self.kind}"
                + ("; labels are integers" if self.kind != "mse" else "")
            )
        return loss

    def _own(self, outputs: Mapping[str, ir.Value]) -> ir.Value:
        named = self.output or (LOSS if LOSS in outputs else None)
        for value in [outputs[named]] if named else outputs.values():
            if dtype_of(value).kind == "f" and math.prod(shape_of(value)) == 1:
                return value
        raise ValueError(
            (f"the output {named!r} is not" if named else f"none of the outputs {list(outputs)} is")
            + " one number to train on: pass loss='cross_entropy' or loss='mse'"
        )

    def _squared_error(self, graph: Graph, scores: ir.Value, target: ir.Value) -> ir.Value | None:
        shape = shape_of(scores)
        # Never broadcast: a column against a row gives a plausible loss, and a wrong one.
        if [n for n in shape if n != 1] != [n for n in shape_of(target) if n != 1]:
            return None
        error = graph.add(
            "Sub", scores, graph.add("CastLike", graph.reshape(target, shape), scores)
        )
        return graph.add("ReduceMean", graph.add("Pow", error, 2), keepdims=0)

    def _cross_entropy(self, graph: Graph, scores: ir.Value, target: ir.Value) -> ir.Value | None:
        shape, given = shape_of(scores), shape_of(target)
        if len(shape) < 2:
            return None
        if dtype_of(target).kind == "f":
            if given != shape:
                return None
            axis = -1 if self.classes_last else 1
            logs = graph.add("LogSoftmax", scores, axis=axis)
            terms = graph.add("Mul", logs, graph.add("CastLike", target, scores))
            rows = graph.add("ReduceSum", terms, [axis])
            return graph.add("Neg", graph.add("ReduceMean", rows, keepdims=0))
        fits_second = given == (shape[0], *shape[2:])
        if given in (shape[:-1], (*shape[:-1], 1)) and (self.classes_last or not fits_second):
            scores, target = as_rows(graph, scores), graph.reshape(target, [math.prod(given)])
        elif not fits_second:
            return None
        return graph.add("SoftmaxCrossEntropyLoss", scores, target, ignore_index=IGNORED_LABEL)
