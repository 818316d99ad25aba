"""Small ONNX models, whose weights are named `trunk_*` and `head_*`."""

import numpy as np
import onnx

CLASSES, VOCABULARY = 3, 11
_HEAD = "y = Gemm(features, head_w, head_b)"
_HEAD_WEIGHTS = {"head_w": (8, CLASSES), "head_b": (CLASSES,)}
_NORM = dict.fromkeys(("trunk_scale", "trunk_shift"), (8,))
_MODELS = {
    "mlp": (
        "float[N, 6] x",
        """
        hidden = Gemm<transB = 1>(x, trunk_w, trunk_b)
        active = Gelu(hidden)
        mixed = MatMul(active, trunk_v)
        features = Tanh(mixed)
        """,
        {"trunk_w": (10, 6), "trunk_b": (10,), "trunk_v": (10, 8)},
    ),
    "conv": (
        "float[N, 2, 7, 7] x",
        """
        edges = Conv<pads = [1, 1, 1, 1]>(x, trunk_w, trunk_b)
        normal = BatchNormalization(edges, trunk_scale, trunk_shift, trunk_mean, trunk_variance)
        active = Relu(normal)
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(active)
        shapes = Conv<group = 2, auto_pad = "SAME_LOWER">(pooled, trunk_v)
        means = GlobalAveragePool(shapes)
        features = Flatten(means)
        """,
        {"trunk_w": (8, 2, 3, 3), "trunk_v": (8, 4, 2, 2), **_NORM}
        | dict.fromkeys(("trunk_b", "trunk_mean", "trunk_variance"), (8,)),
    ),
    "transformer": (
        "int64[N, 5] x",
        """
        [embed] tokens = Gather(trunk_table, x)
        placed = Add(tokens, trunk_positions)
        normal = LayerNormalization(placed, trunk_scale, trunk_shift)
        all = MatMul(normal, trunk_w)
        split = Constant<value_ints = [0, 5, 6, 4]>()
        heads = Reshape(all, split)
        stacked = Transpose<perm = [0, 2, 1, 3]>(heads)
        q, k, v = Split<axis = 1, num_outputs = 3>(stacked)
        keys = Transpose<perm = [0, 1, 3, 2]>(k)
        scores = MatMul(q, keys)
        shares = Softmax(scores)
        mixed = MatMul(shares, v)
        unstacked = Transpose<perm = [0, 2, 1, 3]>(mixed)
        merged = Constant<value_ints = [0, 5, 8]>()
        attended = Reshape(unstacked, merged)
        residual = Add(attended, placed)
        hidden = MatMul(residual, trunk_v)
        active = Gelu<approximate = "tanh">(hidden)
        first = Constant<value_int = 0>()
        features = Gather<axis = 1>(active, first)
        """,
        {"trunk_table": (VOCABULARY, 8), "trunk_positions": (5, 8), **_NORM}
        | {"trunk_w": (8, 24), "trunk_v": (8, 8)},
    ),
}
NAMES = tuple(_MODELS)


def parse(inputs, outputs, nodes, weights=None):
    header = '<ir_version: 9, opset_import: ["": 20]>'
    model = onnx.parser.parse_model(f"{header} model ({inputs}) => ({outputs}) {{ {nodes} }}")
    for name, array in (weights or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def weights(name, seed=0):
    random, shapes = np.random.default_rng(seed), _MODELS[name][2] | _HEAD_WEIGHTS
    drawn = {key: random.normal(0, 0.5, shape).astype(np.float32) for key, shape in shapes.items()}
    return {key: abs(x) + 0.5 if "variance" in key else x for key, x in drawn.items()}


def make(name, seed=0):
    inputs, nodes, _ = _MODELS[name]
    return parse(inputs, f"float[N, {CLASSES}] y", nodes + _HEAD, weights(name, seed))


def save(name, folder, seed=0):
    """Saves a model with external weights, in a file named as the provider names its own."""
    folder.mkdir()
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(make(name, seed), folder / "model.onnx", **external)
    return folder / "model.onnx"


def batch(name, size=4, seed=0):
    random = np.random.default_rng(seed)
    if name == "transformer":
        x = random.integers(-VOCABULARY, VOCABULARY, (size, 5))
    else:
        x = random.normal(size=(size, 6) if name == "mlp" else (size, 2, 7, 7)).astype(np.float32)
    return {"x": x, "target": random.integers(CLASSES, size=size)}


def placed_on(trainer, feeds, mode="evaluate"):
    """Returns the operators that MIGraphX runs, and those that it does not."""
    ops = trainer.explain(feeds, mode).ops
    ours = [op.operator for op in ops if op.provider.startswith("migraphx")]
    return ours, [op.operator for op in ops if not op.provider.startswith("migraphx")]


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_allclose(found[key], array, 1e-4, 1e-5, err_msg=key, strict=True)
