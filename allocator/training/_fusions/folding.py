"""Work that need not be done in every step."""

import math

from onnx_ir import Node, Value

from allocator.training._graph.graph import Graph
from allocator.training._graph.transformers import Rule

#: Constants lie outside the plan, so larger results are left to be computed within it.
_MOST_ELEMENTS = 1 << 16


class ConstantFolding(Rule):
    level = 0

    def condition(self, graph: Graph, node: Node) -> bool:
        return (
            all(x is None or x.const_value is not None for x in node.inputs)
            and all(math.prod(graph.shape_of(y)) <= _MOST_ELEMENTS for y in node.outputs)
            and graph.operators[graph.name_of(node)].portable
        )

    def action(self, graph: Graph, node: Node) -> list[Value]:
        return [graph.constant(array) for array in graph.evaluate(node)]


class SparseGradientFusion(Rule):
    """Adds the gradient of a slice or of some rows straight to the rest, not first to zeros."""

    stage, level, op_types = "backward", 1, ("Add",)

    def action(self, graph: Graph, node: Node) -> Value | None:
        for rest, part in node.inputs, node.inputs[::-1]:
            for kind in "allocator.ScatterAdd", "allocator.SliceAdd":
                if (sparse := graph.made_by(part, kind)) and graph.is_used_once(part):
                    zeros, *others = sparse.inputs
                    expanded = graph.made_by(zeros, "Expand")
                    is_alike = rest and zeros and rest.shape == zeros.shape
                    if is_alike and expanded and graph.scalar_of(expanded.inputs[0]) == 0:
                        return graph.add(kind, rest, *others, **graph.attributes_of(sparse))
        return None
