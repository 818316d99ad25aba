"""Fuses a linear layer with its ReLU. After `pip install examples/plugin` every Trainer does so."""

from onnx_ir import Node, Value

from allocator.training import Graph, Operator, Rule, Tape, Tensor


def gemm_relu(tape: Tape, x: Tensor, weights: Tensor, bias: Tensor, *, transB: int) -> Tensor:
    """The bias and the ReLU work in the product's own memory."""
    weights = weights.T if transB else weights
    y = tape.empty((x.shape[0], weights.shape[1]), x.dtype)
    tape.call("matmul", x, weights, out=y)
    tape.map("add", y, bias, out=y)
    return tape.map("maximum", y, 0, out=y)


def gemm_relu_gradient(
    graph: Graph, dy: Value, y: Value, x: Value, weights: Value, bias: Value, *, transB: int
) -> list[Value]:
    """The result tells where the ReLU was open, so the product is never kept."""
    dz = graph.add("Where", graph.add("Greater", y, 0), dy, 0)
    return [
        graph.add("Gemm", dz, weights, transB=1 - transB),
        graph.add("Gemm", dz, x, transA=1) if transB else graph.add("Gemm", x, dz, transA=1),
        graph.sum_to(dz, bias),
    ]


GEMM_RELU = Operator("example.GemmRelu", gemm_relu, gemm_relu_gradient, portable=True)


class GemmReluFusion(Rule):
    """It runs after the built-in fusions, which have made one Gemm of a MatMul and an Add."""

    op_types = ("Relu",)
    operators = (GEMM_RELU,)

    def condition(self, graph: Graph, node: Node) -> bool:
        gemm = graph.made_by(node.inputs[0], "Gemm")
        if gemm is None or not graph.is_used_once(node.inputs[0]):
            return False
        given = graph.attributes_of(gemm)
        is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
        return is_plain and len(graph.inputs_of(gemm)) == 3

    def action(self, graph: Graph, node: Node) -> Value:
        gemm = graph.made_by(node.inputs[0], "Gemm")
        assert gemm is not None
        transB = graph.attributes_of(gemm).get("transB", 0)
        return graph.add(GEMM_RELU.name, *gemm.inputs, transB=transB)
