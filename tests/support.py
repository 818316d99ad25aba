"""What tests and the programs that they start have in common."""

import ctypes
import inspect
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parent


def run(*command, status=0, env=None, **options):
    """Runs a command, which must end with `status`; None accepts any."""
    result = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        **options,
    )
    assert status in (None, result.returncode), result.stdout[-3000:] + result.stderr[-6000:]
    return result


def python(code, *arguments, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), *arguments, **options)


def cli(*words, **options):
    return run(sys.executable, "-m", "allocator", *words, **options)


def in_fresh_process(test):
    """Runs a test's body in a new interpreter, which must print nothing on standard error.

    The body imports what it needs itself, so that it decides the order. It sees this module's
    names, and its arguments must survive `repr`.
    """
    lines, first = inspect.getsourcelines(test)
    start = next(i for i, line in enumerate(lines) if line.startswith("def "))
    # Importing pytest takes longer than many of these tests do.
    imports = "import pytest\n" if "pytest" in "".join(lines[start:]) else ""
    source = "\n" * (first + start - 1) + "".join(lines[start:])

    def launch(**arguments):
        plain = {k: str(v) if isinstance(v, Path) else v for k, v in arguments.items()}
        code = (
            f"import sys; sys.path.insert(0, {str(TESTS)!r})\n"
            f"{imports}from support import *\n"
            f"exec(compile({source!r}, {inspect.getfile(test)!r}, 'exec'))\n"
            f"{test.__name__}(**{plain!r})"
        )
        assert python(code).stderr == ""

    launch.__signature__ = inspect.signature(test)
    return launch


def proc_bytes(field, file="status", process="self"):
    text = Path(f"/proc/{process}/{file}").read_text()
    return int(re.search(rf"^{field}:\s*(\d+) kB", text, re.MULTILINE)[1]) * KiB


def rss():
    return proc_bytes("Rss", "smaps_rollup")


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)


def fill(buffer, byte):
    ctypes.memset(buffer.ptr, byte, buffer.nbytes)
    return buffer


def is_filled(buffer, byte):
    return bytes(buffer) == bytes([byte]) * buffer.nbytes


def library():
    import allocator

    return ctypes.CDLL(str(Path(allocator.get_library_dir(), "liballocator.so")))


def onnx_sum_model():
    """Expands a 1 to the shape that it is given, and sums that: memory use on demand."""
    from onnx import TensorProto, helper

    nodes = [
        helper.make_node("Expand", ["one", "shape"], ["ones"]),
        helper.make_node("ReduceSum", ["ones"], ["sum"], keepdims=0),
    ]
    graph = helper.make_graph(
        nodes,
        "sum",
        [helper.make_tensor_value_info("shape", TensorProto.INT64, [None])],
        [helper.make_tensor_value_info("sum", TensorProto.DOUBLE, [])],
        [helper.make_tensor("one", TensorProto.DOUBLE, [1], [1])],
    )
    opsets = [helper.make_opsetid("", 18)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


def work_of(framework):
    """A function that has `framework` hold `size` bytes for a moment, and returns `size`."""
    if framework == "numpy":
        import numpy as np

        return lambda size: int(np.ones(size // 8).sum()) * 8
    if framework == "torch":
        import torch

        return lambda size: int(torch.ones(size // 8, dtype=torch.float64).sum()) * 8

    import numpy as np
    import onnxruntime as ort

    session = ort.InferenceSession(onnx_sum_model())
    quiet = ort.RunOptions()
    quiet.log_severity_level = 4
    return lambda size: int(session.run(None, {"shape": np.array([size // 8])}, quiet)[0]) * 8


def drawn_by(framework, arena=None):
    import allocator

    return (arena or allocator.default_arena()).stats().frameworks[framework].allocated_bytes


def write_classifier(model_path, data_path):
    """Writes a model of two layers, `encoder` and `head`, and rows to train it on."""
    import numpy as np
    import onnx

    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 20]> g (float[n, 4] x) => (float[n, 3] scores) {
            hidden = MatMul(x, encoder)  active = Relu(hidden)  scores = MatMul(active, head)
        }""")
    random = np.random.default_rng(0)
    for node, shape in (model.graph.node[0], (4, 80)), (model.graph.node[2], (80, 3)):
        node.input[1] += ".weight"
        weight = random.normal(0, 0.2, shape).astype("f4")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, node.input[1]))
    onnx.save(model, model_path)
    x = random.normal(size=(64, 4)).astype("f4")
    np.savez(data_path, x=x, y=x[:, :3].argmax(1))
