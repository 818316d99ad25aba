"""A small model and its data, in the working directory, for `allocator train`."""

from pathlib import Path

import numpy as np
import onnx

ROWS = 50
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(ROWS, 4))
Y = X[:, :3].argmax(1)
#: The model has dropout, so that a resumed run must restore the random state too.
LAYERS = """
    hidden = Gemm (features, w1, b1)
    active = Relu (hidden)
    kept = Dropout (active, ratio, mode)
    scores = Gemm (kept, w2, b2)
"""


def write_model(batch="n", width=3, inputs="", outputs=None, tail="", **saving):
    outputs = outputs or f"float[{batch}, {width}] scores"
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 20]> g (float[{batch}, 4] features {inputs}) => '
        f"({outputs}) <float ratio = {{0.1}}, bool mode = {{1}}> {{ {LAYERS} {tail} }}"
    )
    random = np.random.default_rng(1)
    for name, shape in {"w1": (4, 80), "b1": (80,), "w2": (80, width), "b2": (width,)}.items():
        array = random.normal(0, 0.2, shape).astype("f4")
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, "m.onnx", **saving)


def weights(path="m.trained.onnx"):
    return {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}
