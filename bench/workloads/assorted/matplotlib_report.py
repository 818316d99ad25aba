"""Matplotlib draws a long series, a scatter plot and a heat map, and saves the figure as PNG."""

import io
import zlib

import numpy as np
from matplotlib.figure import Figure


def build(threads):
    rng = np.random.default_rng(0)
    series = rng.normal(size=100_000).cumsum()
    points = rng.normal(size=(2, 4000))
    field = rng.normal(size=(600, 600)).cumsum(0).cumsum(1)

    def step(i):
        figure = Figure(figsize=(12, 5), dpi=110)
        left, middle, right = figure.subplots(1, 3)
        left.plot(series + i, linewidth=0.5)
        middle.scatter(*points, s=4, alpha=0.4)
        right.imshow(np.roll(field, i, 0))
        figure.savefig(file := io.BytesIO(), format="png")
        return zlib.crc32(file.getvalue())

    return step
