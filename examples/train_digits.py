"""Trains a small convolutional ONNX model on scikit-learn's digits, and checks it in ONNX Runtime.

python examples/train_digits.py [digits.onnx]
"""

import math
import sys

import numpy as np
import onnx
import onnxruntime
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from allocator import training

EPOCHS, BATCH_SIZE, LEARNING_RATE = 20, 32, 1e-2
GRAPH = """
<ir_version: 9, opset_import: ["": 20]>
digits (float[batch, 1, 8, 8] images) => (float[batch, 10] scores)
<float rate = {0.4}, bool is_training = {1}>
{
    edges = Conv <pads = [1, 1, 1, 1]> (images, first, first_bias)
    active_edges = Relu (edges)
    strokes = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (active_edges, second, second_bias)
    active_strokes = Relu (strokes)
    features = Flatten (active_strokes)
    kept = Dropout (features, rate, is_training)
    scores = Gemm <transB = 1> (kept, last, last_bias)
}
"""
LAYERS = {"first": (16, 1, 3, 3), "second": (32, 16, 3, 3), "last": (10, 32 * 4 * 4)}


def untrained_model(random):
    model = onnx.parser.parse_model(GRAPH)
    for name, shape in LAYERS.items():
        weights = random.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)
        for key, array in (name, weights), (f"{name}_bias", np.zeros(shape[0])):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("f4"), key))
    return model


def main(path="digits.onnx"):
    digits, random = load_digits(), np.random.default_rng(0)
    images = (digits.images[:, None] / 16).astype(np.float32)
    images, test_images, labels, test_labels = train_test_split(
        images, digits.target, test_size=0.25, stratify=digits.target, random_state=0
    )

    trainer = training.Trainer(untrained_model(random), training.AdamW(), loss="cross_entropy")
    print(trainer.explain({"images": images[:BATCH_SIZE], "target": labels[:BATCH_SIZE]}))
    for epoch in range(EPOCHS):
        trainer.optimizer.lr = LEARNING_RATE * (1 - epoch / EPOCHS)
        order = random.permutation(len(images))
        losses = [
            trainer.step({"images": images[rows], "target": labels[rows]})
            for rows in np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE))
        ]
        print(f"epoch {epoch + 1}: loss {np.mean(losses):.4f}")
    trainer.save(path)

    (scores,) = onnxruntime.InferenceSession(path).run(None, {"images": test_images})
    ours = trainer.evaluate({"images": test_images})["scores"]
    np.testing.assert_allclose(scores, ours, rtol=1e-4, atol=1e-4)
    accuracy = np.mean(scores.argmax(1) == test_labels)
    print(f"{path} in ONNX Runtime: {accuracy:.1%} of {len(test_labels)} held-out digits")


if __name__ == "__main__":
    main(*sys.argv[1:])
