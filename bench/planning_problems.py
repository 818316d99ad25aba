"""Generated planning problems."""

import numpy as np
from omnimalloc.benchmark.sources.pinwheel import PinwheelSource

from allocator.planning import Lifetimes


def pinwheel(count: int, seed: int) -> Lifetimes:
    """A rectangle 1 MiB high, cut so that no straight line crosses it."""
    pieces = PinwheelSource(count, seed=seed).get_allocations()
    return Lifetimes(*zip(*((piece.start, piece.end, piece.size) for piece in pieces), strict=True))


def short_lives(count: int, seed: int) -> Lifetimes:
    """One birth a tick, and lives that are geometric with mean 50."""
    random, lower = np.random.default_rng(seed), np.arange(count)
    return Lifetimes(lower, lower + random.geometric(1 / 50, count), _sizes(random, count))


def training_like(count: int, seed: int) -> Lifetimes:
    """Lives with mean 10, but a tenth of the first half lives until the mirrored time."""
    random, lower = np.random.default_rng(seed), np.arange(count)
    saved = (lower < count // 2) & (random.random(count) < 0.1)
    upper = np.where(saved, count - lower, lower + random.geometric(1 / 10, count))
    return Lifetimes(lower, upper, _sizes(random, count))


def _sizes(random: np.random.Generator, count: int) -> np.ndarray:
    """Log-uniform from 64 B to 1 MiB."""
    return np.exp2(random.uniform(6, 20, count)).astype(np.int64)
