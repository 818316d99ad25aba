"""Checking a graph after an outside transformer, which may have edited it through onnx-ir."""

from collections.abc import Hashable

import onnx_ir as ir

from allocator.training._graph.graph import Graph
from allocator.training._graph.values import attributes_of, inputs_of, kind_of, name_of


class Snapshot:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes = {node: _summary(node) for node in graph.onnx}
        self._inputs = list(graph.onnx.inputs)
        self._outputs = _output_types(graph)

    def settle(self) -> bool:
        """Whether anything has changed. What has is built again, which checks and completes it."""
        graph = self._graph
        if list(graph.onnx.inputs) != self._inputs:
            raise ValueError("the graph's inputs were changed")
        if graph.onnx.num_nodes() != len(self._nodes):
            has_changed = True
        else:
            has_changed = any(self._nodes.get(node) != _summary(node) for node in graph.onnx)
        if has_changed:
            graph._prune()
            graph.onnx.sort()
            for node in [n for n in graph.onnx if self._nodes.get(n) != _summary(n)]:
                self._rebuild(node)
            for value in (x for node in graph.onnx for x in inputs_of(node)):
                self._require_source(value)
        for value in graph.onnx.outputs:
            self._require_source(value)
        if _output_types(graph) != self._outputs:
            raise ValueError("the graph's outputs were changed in number, shape or type")
        return has_changed

    def _rebuild(self, node: ir.Node) -> None:
        graph = self._graph
        if node.graph is None:
            return
        inputs = [value and self._require_source(value) for value in node.inputs]
        graph.cursor, graph.origin = node, node.name or ""
        outputs = graph.add_many(name_of(node), *inputs, **attributes_of(node))
        graph.replace(node, outputs[: len(node.outputs)])

    def _require_source(self, value: ir.Value) -> ir.Value:
        if (node := value.producer()) is not None and node.graph is self._graph.onnx:
            return value
        if value.const_value is not None:
            value.shape, value.dtype = (
                ir.Shape(kind_of(value.const_value)[0]),
                value.const_value.dtype,
            )
        elif not value.is_graph_input():
            raise ValueError(f"{value.name!r} is read, but nothing gives it")
        return value


def _summary(node: ir.Node) -> Hashable:
    return name_of(node), node.inputs, tuple(node.attributes.values()).__repr__()


def _output_types(graph: Graph) -> list[object]:
    return [(value.shape and value.shape.dims, value.dtype) for value in graph.onnx.outputs]
