"""Instance masks: a full-size array of zeros for each small object in a picture."""

import numpy as np


def build(threads):
    picture = np.random.default_rng(0).random((1400, 1400), np.float32)

    def step(i):
        rng, masks = np.random.default_rng(i), []
        for top, left in rng.integers(0, 1300, (150, 2)):
            masks.append(np.zeros(picture.shape, bool))
            masks[-1][top : top + 60, left : left + 60] = (
                picture[top : top + 60, left : left + 60] > 0.5
            )
        return sum(int(np.count_nonzero(mask)) for mask in masks) + float((picture * 2 - 1).sum())

    return step
