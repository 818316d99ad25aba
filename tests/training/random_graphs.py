"""Seeded random models: chains and diamonds of views, arithmetic, products, norms and dropout."""

import math
import random

import numpy as np
import onnx
import torch
from paired_models import Case, attributes
from torch.nn import functional as F

_LARGEST = 600


class RandomGraph:
    """Each node is written twice, as ONNX text and as a PyTorch function."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.inputs = {"is_training": np.array(True)}
        #: Each dropout's mask, for the caller to fill in before it asks PyTorch.
        self.masks = {}
        self._lines, self._functions, self._samples = [], {}, {}
        shape = [self.random.choice([1, 2, 3, 4, 4]) for _ in range(self.random.randint(2, 4))]
        values = [self.weight(*shape)]
        for _ in range(self.random.randint(3, 16)):
            x = values[-1] if self.random.random() < 0.7 else self.random.choice(values)
            y = self.random.choice(STEPS)(self, x)
            if y is not None and math.prod(self.shape(y)) <= _LARGEST:
                values.append(y)
        ends = {values[-1], *self.random.sample(values, min(len(values), 2))}
        flat = [self.reshape(x, [-1]) for x in sorted(ends)]
        self._result = self.node("Concat", lambda *parts: torch.cat(parts), *flat, axis=0)
        body = "\n".join([*self._lines, f"y = Identity({self._result})"])
        self.case = Case(body, self._in_pytorch, self.inputs)

    def model(self):
        model, kind = self.case.model(), onnx.TensorProto.BOOL
        masks = (onnx.helper.make_tensor_value_info(name, kind, None) for name in self.masks)
        model.graph.output.extend(masks)
        return model

    def shape(self, x):
        return list(self._samples[x].shape)

    def given(self, contents):
        name = f"given{len(self.inputs)}"
        self.inputs[name] = contents
        if isinstance(contents, np.ndarray):
            self._samples[name] = torch.tensor(contents)
        return name

    def weight(self, *shape):
        """Returns a weight of that shape. It often reuses one, so that weights are shared."""
        old = [n for n in self.inputs if n in self._samples and self._is_float(n, list(shape))]
        if old and self.random.random() < 0.5:
            return self.random.choice(old)
        return self.given(self.numbers.uniform(-1, 1, shape).astype(np.float32))

    def partner(self, shape):
        """Returns any earlier value of that shape, or else a weight."""
        alike = [name for name in self._samples if self._is_float(name, shape)]
        return self.random.choice([*alike, None]) or self.weight(*shape)

    def node(self, operator, function, *inputs, more_outputs="", **options):
        name, tensors = f"v{len(self._lines)}", [x for x in inputs if x in self._samples]
        call = f"{operator}{attributes(**options)}({', '.join(inputs)})"
        self._lines.append(f"{name}{more_outputs} = {call}")
        self._functions[name] = function, tensors
        self._samples[name] = function(*(self._samples[x] for x in tensors))
        return name

    def reshape(self, x, shape):
        return self.node("Reshape", lambda x: x.reshape(shape), x, self.given(shape))

    def axis(self, x):
        return self.random.randrange(len(self.shape(x)))

    def _is_float(self, name, shape):
        return self.shape(name) == shape and self._samples[name].is_floating_point()

    def _in_pytorch(self, **known):
        for name, (function, inputs) in self._functions.items():
            known[name] = function(*(known[x] for x in inputs))
        return known[self._result]


def transpose(g, x):
    axes = g.random.sample(range(len(g.shape(x))), len(g.shape(x)))
    return g.node("Transpose", lambda x: x.permute(axes), x, perm=axes)


def reshape(g, x):
    shape = g.random.sample(g.shape(x), len(g.shape(x)))
    if len(shape) > 2 and g.random.random() < 0.5:
        shape[:2] = [shape[0] * shape[1]]
    return g.reshape(x, shape)


def cut(g, x):
    axis, step = g.axis(x), g.random.choice([1, 2, -1])
    length = g.shape(x)[axis]
    start, end = (-1, -99) if step < 0 else (g.random.randrange(length), 99)
    kept = torch.tensor(range(length)[start:end:step])
    place = (g.given([number]) for number in (start, end, axis, step))
    return g.node("Slice", lambda x: x.index_select(axis, kept), x, *place)


def reduce_and_expand(g, x):
    axis, shape = g.axis(x), g.shape(x)
    name, f = g.random.choice([("ReduceSum", torch.sum), ("ReduceMean", torch.mean)])
    reduced = g.node(name, lambda x: f(x, axis, True), x, g.given([axis]))
    return g.node("Expand", lambda x: x.expand(shape), reduced, g.given(shape))


def concatenate(g, x):
    axis = g.axis(x)
    return g.node(
        "Concat", lambda *parts: torch.cat(parts, axis), x, g.partner(g.shape(x)), axis=axis
    )


def gather(g, x):
    axis = g.axis(x)
    indices = g.given(g.numbers.integers(0, g.shape(x)[axis], g.shape(x)[axis]))
    return g.node("Gather", lambda x, i: x.index_select(axis, i), x, indices, axis=axis)


def activate(g, x):
    name = g.random.choice(["Tanh", "Sigmoid", "Sin", "Neg", "Erf", "Gelu"])
    return g.node(name, F.gelu if name == "Gelu" else getattr(torch, name.lower()), x)


def rectify(g, x):
    """Applies a shifted ReLU. At 0, rounding would decide the gradient of an input like a - a."""
    shifted = g.node("Add", lambda x: x + 0.123, x, g.given(0.123))
    return g.node("Relu", torch.relu, shifted)


def combine(g, x):
    name, shape = g.random.choice(["Add", "Sub", "Mul"]), g.shape(x)
    other = g.partner(shape if g.random.random() < 0.7 else shape[-1:])
    return g.node(name, getattr(torch, name.lower()), *g.random.sample([x, other], 2))


def choose(g, x):
    mask = g.given(g.numbers.random(g.shape(x)) < 0.5)
    return g.node("Where", torch.where, mask, x, g.partner(g.shape(x)))


def linear(g, x):
    width = g.shape(x)[-1]
    weights = g.weight(width, width)
    if g.random.random() < 0.5:
        weights = g.node("Transpose", torch.t, weights)
    y = g.node("MatMul", torch.matmul, x, weights)
    return g.node("Add", torch.add, y, g.weight(width)) if g.random.random() < 0.5 else y


def attend(g, x):
    *stack, rows, columns = range(len(g.shape(x)))
    keys = g.node("Transpose", lambda x: x.mT, g.partner(g.shape(x)), perm=[*stack, columns, rows])
    return g.node("MatMul", torch.matmul, softmax(g, g.node("MatMul", torch.matmul, x, keys)), x)


def softmax(g, x):
    axis = g.axis(x)
    name, f = g.random.choice([("Softmax", torch.softmax), ("LogSoftmax", torch.log_softmax)])
    return g.node(name, lambda x: f(x, axis), x, axis=axis)


def layer_norm(g, x):
    def reference(x, scale, bias):
        return F.layer_norm(x, scale.shape, scale, bias, 0.25)

    affine = (g.weight(g.shape(x)[-1]) for _ in range(2))
    return g.node("LayerNormalization", reference, x, *affine, epsilon=0.25)


def batch_norm(g, x):
    def reference(x, scale, bias):
        return F.batch_norm(x, None, None, scale, bias, True, eps=0.25)

    if math.prod(g.shape(x)) == (channels := g.shape(x)[1]):
        return None
    inputs = x, g.weight(channels), g.weight(channels), *(g.given([1.0] * channels) for _ in "mv")
    y = g.node("BatchNormalization", reference, *inputs, training_mode=1, epsilon=0.25)
    return g.node("Relu", torch.relu, y) if g.random.random() < 0.5 else y


def convolve_and_pool(g, x):
    if len(g.shape(x)) != 4:
        return None
    weights, pads = g.weight(g.shape(x)[1], g.shape(x)[1], 3, 3), [1] * 4
    y = g.node("Conv", lambda x, w: F.conv2d(x, w, padding=1), x, weights, pads=pads)
    window = {"kernel_shape": [3, 3], "pads": pads, "count_include_pad": 1}
    return g.node("AveragePool", lambda x: F.avg_pool2d(x, 3, 1, 1), y, **window)


def dropout(g, x):
    mask = f"mask{len(g.masks)}"
    g.masks[mask] = True

    def reference(x):
        return x * torch.tensor(g.masks[mask]) / 0.75

    return g.node("Dropout", reference, x, g.given(0.25), "is_training", more_outputs=f", {mask}")


STEPS = [
    *(transpose, reshape, cut, reduce_and_expand, concatenate, gather, choose, dropout, dropout),
    *(activate, activate, rectify, combine, combine, combine, combine, linear, linear, attend),
    *(softmax, layer_norm, batch_norm, convolve_and_pool),
]
