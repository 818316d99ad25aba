"""Comparing a GPU provider with `cpu`, on the simulator and a strict stand-in for CuPy."""

import contextlib

import numpy as np
import small_graphs
import strict_cupy
from small_graphs import assert_close, graph

from allocator import testing, training

SETTINGS = [("cuda", "lazy"), ("cuda", 3), ("rocm", "lazy"), ("rocm", 7)]


@contextlib.contextmanager
def simulation(vendor="cuda", schedule="lazy", devices=2):
    with (
        testing.simulate(vendor, devices, schedule=schedule) as gpu,
        strict_cupy.installed(gpu, vendor) as cupy,
    ):
        yield cupy
        gpu.synchronize()
        assert gpu.hazards == []
        assert cupy.temporaries == []


def train(model, batches, providers, **options):
    """Trains on the batches, and returns every result that a caller can observe."""
    # Epsilon is large, because Adam would magnify rounding errors in gradients that should be zero.
    options = {"optimizer": training.AdamW(1e-2, eps=1e-3), "debug": True} | options
    trainer = training.Trainer(model, providers=providers, **options)
    seen = {"losses": np.array([trainer.step(feeds) for feeds in batches])}
    seen |= {f"gradient of {name}": x for name, x in trainer.gradients(batches[0]).items()}
    return seen | trainer.parameters | trainer.buffers | trainer.evaluate(batches[0])


def assert_as_on_the_cpu(model, batches, providers, **options):
    expected = train(model, batches, ["cpu"], **options)
    assert_close(train(model, batches, providers, **options), expected, 1e-4)


def cube(tape, x):
    return tape.map(lambda array, out: np.power(array, 3, out=out), x)


#: This operator's kernel is in Python, so each pass copies to the host and back around it.
CUBE = training.Operator(
    "Cube",
    cube,
    lambda g, dy, y, x: g.add("Mul", g.add("Div", g.add("Cube", x), x), g.add("Mul", dy, 3)),
)


def across_borders():
    text = """borders (float[N, 6] x) => (float[N, 3] y) {
        a = MatMul(x, w1)  t = Tanh(a)  b = Cube(t)  c = MatMul(b, w2)  u = Tanh(c)  y = Cube(u)
    }"""
    batches = [small_graphs.batch(seed=seed) for seed in range(4)]
    return graph(text, w1=(6, 3), w2=(3, 3)), batches


def cross_borders(provider, **options):
    options |= {"loss": "cross_entropy", "operators": [CUBE]}
    assert_as_on_the_cpu(*across_borders(), [provider, "cpu"], **options)
