"""The examples of training, run as their readers would."""

import ast
import re
import shutil
import sys

import numpy as np
import onnx
import pytest
from support import ROOT, python, run

from allocator import training

EXAMPLES = ROOT / "examples"


@pytest.mark.full
def test_the_digits_reach_97_percent_in_onnx_runtime(tmp_path):
    alone = {"OMP_NUM_THREADS": "1"}  # a thread pool would spin while another test holds a core
    printed = run(sys.executable, EXAMPLES / "train_digits.py", cwd=tmp_path, env=alone).stdout
    assert float(re.search(r"ONNX Runtime: ([\d.]+)% of 450 held-out", printed)[1]) >= 97
    onnx.checker.check_model(tmp_path / "digits.onnx", full_check=True)


@pytest.mark.full
def test_minilm_is_fused_and_improves_on_held_out_sentences(tmp_path):
    printed = run(sys.executable, EXAMPLES / "fine_tune_minilm.py", cwd=tmp_path).stdout
    ran = printed.partition("transformers:")[0]
    assert {"LayerNormalization*13", "LayerNormGrad*13", "Gelu*6"} <= set(re.split(r"[,\s]+", ran))
    assert not re.search(r"\b(Erf|Pow|ReduceMean)\*", ran)
    before, *_, after = map(float, re.findall(r"accuracy ([\d.]+)%", printed))
    assert after >= before + 15
    assert float(re.search(r"differ by at most (\S+)", printed)[1]) < 1e-3


def test_the_plugin_uses_only_public_names():
    tree = ast.parse((EXAMPLES / "plugin/gemm_relu.py").read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("allocator"):
            assert node.module == "allocator.training"
            assert {alias.name for alias in node.names} <= set(training.__all__)
        assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_"))


def write_classifier(path, first_layer, first_shape):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 20]> g (float[n, 784] x) => (float[n, 10] y) '
        f"{{ {first_layer} a = Relu (h) y = Gemm (a, w2, b2) }}"
    )
    random = np.random.default_rng(0)
    for name, shape in {"w1": first_shape, "b1": (500,), "w2": (500, 10), "b2": (10,)}.items():
        array = random.normal(0, 0.05, shape).astype("f4")
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)


def test_the_installed_plugin_fires_on_the_classifier_and_changes_no_result(tmp_path):
    source = shutil.copytree(EXAMPLES / "plugin", tmp_path / "source")  # pip builds in place
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site", source)
    write_classifier(tmp_path / "gemm.onnx", "h = Gemm <transB = 1> (x, w1, b1)", (500, 784))
    write_classifier(tmp_path / "matmul.onnx", "p = MatMul (x, w1) h = Add (p, b1)", (784, 500))
    code = """
        import numpy as np
        from allocator import training

        random = np.random.default_rng(1)
        feeds = {"x": random.normal(size=(16, 784)), "target": random.integers(10, size=16)}
        for path in "gemm.onnx", "matmul.onnx":
            fused, plain = (
                training.Trainer(path, training.SGD(0.01), "cross_entropy", plugins=on, debug=True)
                for on in (True, False)
            )
            for trainer, fired in (fused, 1), (plain, 0):
                explanation = trainer.explain(feeds)
                operators = [op.operator for op in explanation.ops]
                assert explanation.transformers.get("GemmReluFusion", 0) == fired
                assert operators.count("example.GemmRelu") == 1 - operators.count("Relu") == fired
            expected = plain.gradients(feeds)
            for name, gradient in fused.gradients(feeds).items():
                np.testing.assert_allclose(gradient, expected[name], rtol=1e-4, atol=1e-6)
            losses = [[trainer.step(feeds) for _ in range(5)] for trainer in (fused, plain)]
            np.testing.assert_allclose(*losses, rtol=1e-4)
            fused.save("saved.onnx")
            assert b"GemmRelu" not in open("saved.onnx", "rb").read()
    """
    assert python(code, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")}).stderr == ""
