"""Runs ONNX's backend cases through ONNX Runtime, and prints how each ended, as JSON."""

import hashlib
import json
import warnings

import numpy as np
import onnx
import onnxruntime as ort
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def contents(value):
    if isinstance(value, list):
        return [contents(item) for item in value]
    if isinstance(value, np.ndarray):
        return (
            value.shape,
            value.dtype,
            value.tolist() if value.dtype.hasobject else value.tobytes(),
        )
    return value


def outcome(case):
    """Returns how the case ended, and a digest of every bit of its outputs."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    (inputs, expected), *_ = case.data_sets
    feeds = {value.name: plain(x) for value, x in zip(case.model.graph.input, inputs, strict=False)}
    try:
        outputs = ort.InferenceSession(case.model.SerializeToString(), options).run(None, feeds)
    except Exception as error:  # ONNX Runtime lacks an operator, a version or a type.
        return "refused", type(error).__name__
    digest = hashlib.sha256(repr(contents(outputs)).encode()).hexdigest()
    try:
        Runner.assert_similar_outputs(plain(list(expected)), outputs, case.rtol, case.atol)
    except (AssertionError, TypeError):
        return "unlike the reference", digest
    return "passed", digest


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    ort.set_default_logger_severity(4)
    ort.set_seed(0)
    np.random.seed(0)
    print(json.dumps({case.name: outcome(case) for case in load_model_tests(kind="node")}))
