"""A few ONNX nodes made into a model with a loss, beside the same arithmetic in PyTorch."""

import dataclasses
import inspect
import math
from collections.abc import Callable

import numpy as np
import onnx
import torch
from torch.nn import functional as F

from allocator import training

INF = math.inf
#: The loss is the sum of the elements of `y`, each times an element of the feed `dy`.
DY = np.random.default_rng(1).standard_normal(1 << 16).astype(np.float32)
LOSS = """
    flat_shape = Constant<value_ints=[-1]>()  first = Constant<value_ints=[0]>()
    flat = Reshape(result, flat_shape)  count = Shape(flat)  factors = Slice(dy, first, count)
    terms = Mul(flat, factors)  loss = ReduceSum<keepdims=0>(terms)
"""
VIEWS = ("transposed", "sliced", "expanded")


class ArrayForms(training.Provider):
    """Runs each operator as a GPU does, where `cpu` has C++ kernels for some."""

    name = "arrays"

    def kernel(self, node, operator):
        return operator.kernel


PROVIDERS = {"cpu": ["cpu"], "dnnl": ["dnnl", "cpu"], "arrays": [ArrayForms()]}


@dataclasses.dataclass(frozen=True)
class Case:
    #: Nodes in ONNX's text format, which compute `y`.
    body: str
    #: The PyTorch function that computes `y`, from the parameters and feeds that its signature
    #: names.
    reference: Callable
    #: Float32 arrays are parameters and other arrays feeds; lists and numbers are constants.
    inputs: dict
    opset: int = 20
    #: One of VIEWS: how the nodes see each parameter, and the gradient of `y`.
    view: str | None = None

    def through(self, view):
        return dataclasses.replace(self, view=view)

    @property
    def parameters(self):
        return {name: self._stored(x) for name, x in self.inputs.items() if _is_parameter(x)}

    @property
    def feeds(self):
        arrays = {name: x for name, x in self.inputs.items() if isinstance(x, np.ndarray)}
        return {"dy": DY, **{name: x for name, x in arrays.items() if not _is_parameter(x)}}

    def model(self):
        """Returns the ONNX model, whose outputs are the scalar `loss` and `y`."""
        parameters, feeds = self.parameters, self.feeds
        header = f'<ir_version: 9, opset_import: ["" : {self.opset}]> case () => ()'
        last = "Transpose" if self.view == "transposed" else "Identity"
        loss = LOSS if self.opset > 11 else _spelled_for_opset_11(LOSS)
        model = onnx.parser.parse_model(f"{header} {{ {self.body} result = {last}(y) {loss} }}")
        graph, held = model.graph, {}
        for name, x in self.inputs.items():
            if name in feeds:
                continue
            held[name] = parameters[name] if name in parameters else _constant(x)
            if name in parameters and self.view:
                held |= _read_through(graph, name, self.view, x.shape)
        graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in held.items())
        describe, kind_of = onnx.helper.make_tensor_value_info, onnx.helper.np_dtype_to_tensor_dtype
        graph.input.extend(describe(name, kind_of(x.dtype), x.shape) for name, x in feeds.items())
        graph.output.extend(describe(name, onnx.TensorProto.FLOAT, None) for name in ("loss", "y"))
        return model

    def expected(self):
        """PyTorch's `y`, and the gradient of each parameter, in double precision."""
        stored = {name: torch.tensor(x).double() for name, x in self.parameters.items()}
        known = {name: torch.tensor(x) for name, x in self.feeds.items()}
        for name, x in stored.items():
            known[name] = self._seen(x.requires_grad_(), self.inputs[name].shape)
        asked = inspect.getfullargspec(self.reference)
        y = self.reference(**{n: x for n, x in known.items() if asked.varkw or n in asked.args})
        flat = (_reversed_axes(y) if self.view == "transposed" else y).flatten()
        (flat * known["dy"][: len(flat)]).sum().backward()
        found = {n: torch.zeros_like(x) if x.grad is None else x.grad for n, x in stored.items()}
        return y.detach().numpy(), {name: x.numpy() for name, x in found.items()}

    def _stored(self, x):
        if self.view == "sliced":
            return np.repeat(x[..., ::-1], 2, axis=-1)
        return {"transposed": x.T, "expanded": x[:1], None: x}[self.view].copy()

    def _seen(self, x, shape):
        if self.view == "sliced":
            return x.flip(-1)[..., ::2]
        return _reversed_axes(x) if self.view == "transposed" else x.expand(shape)


def assert_close(found, expected, name="", tolerance=1e-4):
    """Compares two arrays, with `tolerance` as a fraction of the largest expected element."""
    assert found.shape == expected.shape, name
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale, err_msg=name)


def _is_parameter(x):
    return isinstance(x, np.ndarray) and x.dtype == np.float32


def _constant(x):
    array = np.array(x)
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def _reversed_axes(x):
    return x.permute(list(range(x.ndim))[::-1])


def _spelled_for_opset_11(text):
    for number in -1, 0:
        text = text.replace(f"value_ints=[{number}]", f"value=int64[1] {{{number}}}")
    return text


def _read_through(graph, name, view, shape):
    """Puts a view between a parameter and its readers, and gives the constants for that."""
    operator, settings = {
        "transposed": ("Transpose", []),
        "sliced": ("Slice", [[-1], [-(1 << 40)], [-1], [-2]]),
        "expanded": ("Expand", [shape]),
    }[view]
    constants = {f"{name}_{i}": np.array(setting) for i, setting in enumerate(settings)}
    for node in graph.node:
        node.input[:] = [f"{name}_view" if each == name else each for each in node.input]
    graph.node.insert(0, onnx.helper.make_node(operator, [name, *constants], [f"{name}_view"]))
    return constants


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def positive(*shape):
    return np.abs(normal(*shape)) + np.float32(0.5)


def tied(*shape):
    return normal(*shape).round()


def integers(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape)


def make_case(body, reference, opset=20, **inputs):
    """Builds a Case. A tuple among the inputs stands for a parameter of that shape."""
    for seed, (name, x) in enumerate(inputs.items()):
        if isinstance(x, tuple):
            inputs[name] = np.random.default_rng(seed).standard_normal(x).astype(np.float32)
    return Case(body, reference, inputs, opset)


def attributes(**given):
    listed = ", ".join(f"{name}={x!r}" for name, x in given.items()).replace("'", '"')
    return f"<{listed}>" if listed else ""


def padded(x, pads, filling=0.0):
    """Pads a tensor, with `pads` in ONNX's order."""
    pairs = list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))
    return F.pad(x, [n for pair in pairs[::-1] for n in pair], value=filling)


def convolution_case(x, w, bias=True, margins=None, **options):
    def reference(x, w, b=None):
        convolve = getattr(F, f"conv{x.ndim - 2}d")
        steps, gaps = options.get("strides", 1), options.get("dilations", 1)
        x = padded(x, margins or options.get("pads", []))
        return convolve(x, w, b, steps, 0, gaps, options.get("group", 1))

    inputs = {"x": x, "w": w, **({"b": w[:1]} if bias else {})}
    return make_case(f"y = Conv{attributes(**options)}({', '.join(inputs)})", reference, **inputs)


def pool_case(kind, x, margins=None, **options):
    """PyTorch pads both sides alike, so other `margins` are added beforehand."""

    def reference(x):
        rank, size = x.ndim - 2, options["kernel_shape"]
        pads = 0 if margins else options.get("pads", [0] * rank)[:rank]
        window = size, options.get("strides", 1), pads
        is_ceil = bool(options.get("ceil_mode"))
        if kind == "MaxPool":
            pool = getattr(F, f"max_pool{rank}d")
            return pool(
                padded(x, margins or [], -INF), *window, options.get("dilations", 1), is_ceil
            )
        pool, counts_pads = getattr(F, f"avg_pool{rank}d"), bool(options.get("count_include_pad"))
        y, share = (
            pool(padded(v, margins or []), *window, is_ceil, counts_pads) for v in (x, x * 0 + 1)
        )
        return y if counts_pads else y / share

    return make_case(f"y = {kind}{attributes(**options)}(x)", reference, x=x)


def assert_agrees_with_pytorch(case, *lists_of_providers):
    model, (y, gradients) = case.model(), case.expected()
    for providers in lists_of_providers:
        trainer = training.Trainer(model, providers=providers, debug=True, plugins=False)
        found = trainer.gradients(case.feeds)
        for name, expected in gradients.items():
            assert_close(found[name], expected, f"the gradient of {name} on {providers}")
        if "training_mode" in case.body:  # evaluation would use the stored statistics
            flat = (y.T if case.view == "transposed" else y).ravel()
            loss = np.array(trainer.step(case.feeds))
            assert_close(loss, flat @ DY[: flat.size], f"the loss on {providers}")
        else:
            assert_close(trainer.evaluate(case.feeds)["y"], y, f"y on {providers}")
