"""A numeric phase, then the results as Python objects and JSON, as a report job does."""

import json

import numpy as np


def build(threads):
    def step(i):
        samples = np.random.default_rng(i).random((4000, 3000), np.float32)
        scores = (np.sqrt(samples) * samples).reshape(400_000, 30).mean(1)
        del samples
        rows = [
            {"id": f"row-{k}", "score": score, "tags": [k % 7]}
            for k, score in enumerate(scores.tolist())
        ]
        return len(json.dumps(rows))

    return step
