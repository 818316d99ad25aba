"""Features are made with NumPy, and LightGBM, which uses malloc, is fitted to them."""

import lightgbm
import numpy as np


def build(threads):
    raw = np.random.default_rng(0).normal(size=(120_000, 20))
    labels = (raw[:, 0] * raw[:, 1] + raw[:, 2] > 0).astype(np.float32)

    def step(i):
        scaled = (raw - raw.mean(0)) / raw.std(0)
        features = np.hstack([scaled, scaled**2, np.roll(scaled, 1 + i % 3, 1) * scaled]).astype(
            np.float32
        )
        del scaled
        options = {
            "objective": "binary",
            "num_threads": threads,
            "verbose": -1,
            "deterministic": True,
        }
        model = lightgbm.train(
            options | {"bin_construct_sample_cnt": 20_000}, lightgbm.Dataset(features, labels), 4
        )
        return float(model.predict(features[:2000]).sum())

    return step
