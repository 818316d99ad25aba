"""A small classifier to extend, and a way to install entry points."""

import numpy as np
import onnx

from allocator import training

RANDOM = np.random.default_rng(0)
FEEDS = {"x": RANDOM.normal(size=(6, 4)).astype("f4"), "target": RANDOM.integers(3, size=6)}


def classifier(middle="a = Relu (h)"):
    """`middle` leads from `h` to `a`, both of shape (n, 8)."""
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 20, "mine": 1]> g (float[n, 4] x) => (float[n, 3] y) '
        f"{{ h = Gemm (x, w1, b1) {middle} y = Gemm (a, w2, b2) }}"
    )
    random = np.random.default_rng(1)
    for name, shape in {"w1": (4, 8), "b1": (8,), "w2": (8, 3), "b2": (3,)}.items():
        array = random.normal(0, 0.5, shape).astype("f4")
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def trainer_of(middle="a = Relu (h)", providers=("cpu",), **options):
    optimizer = training.SGD(0.1)
    model = classifier(middle)
    return training.Trainer(model, optimizer, "cross_entropy", providers, debug=True, **options)


def assert_trains_alike(trainer, reference):
    expected = reference.gradients(FEEDS)
    for name, gradient in trainer.gradients(FEEDS).items():
        np.testing.assert_allclose(gradient, expected[name], rtol=1e-4, atol=1e-6, err_msg=name)
    losses = [[each.step(FEEDS) for _ in range(3)] for each in (trainer, reference)]
    np.testing.assert_allclose(*losses, rtol=1e-5)


def operators_of(trainer, mode="step"):
    return [op.operator for op in trainer.explain(FEEDS, mode).ops]


def declare(folder, group, **targets):
    """Makes `folder` hold a distribution with these entry points."""
    record = folder / f"{group}-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {group}\nVersion: 1.0\n")
    lines = [f"[allocator.{group}]", *(f"{name} = {value}" for name, value in targets.items())]
    (record / "entry_points.txt").write_text("\n".join(lines))
