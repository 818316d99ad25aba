"""A time limit bounds a solve. CPU time cannot outrun the clock, however busy the machine is."""

import time

import numpy as np
import pytest
from planning.problems import constrained, endless, scattered

from allocator import planning

ODD = np.arange(4000) % 97 + 1
PROBLEMS = {
    "small and hard": endless,
    "crowded": lambda: planning.Lifetimes(**scattered(4000, 0, life=1000), alignment=ODD),
    "constrained": lambda: constrained(20_000, 0),
    "huge": lambda: planning.Lifetimes(**scattered(300_000, 0, life=300), alignment=24),
}


def timed(lifetimes, time_limit):
    start = time.thread_time()
    plan = planning.solve(lifetimes, time_limit=time_limit, effort=100)
    return plan, time.thread_time() - start


@pytest.mark.parametrize(
    ("name", "limit"),
    [("small and hard", 0.05), *(pytest.param(n, 1, marks=pytest.mark.full) for n in PROBLEMS)],
)
def test_a_solve_ends_soon_after_its_time_limit(name, limit):
    lifetimes = PROBLEMS[name]()
    _, first_plan = timed(lifetimes, 0)
    plan, seconds = timed(lifetimes, limit)
    assert not plan.optimal, "it ended for another reason"
    assert seconds < limit + 3 * first_plan + 0.5
    planning.check(lifetimes, plan.offsets)


@pytest.mark.full
def test_many_holes_between_fixed_buffers_do_not_hold_up_the_first_plan():
    """Trying each buffer at each hole would take minutes."""
    random, rows = np.random.default_rng(0), np.arange(200_000)
    upper, size = rows + random.integers(1, len(rows), len(rows)), 64 << rows % 13
    fixed = np.where(rows % 10 == 0, rows << 16, -1)
    lifetimes = planning.Lifetimes(rows, upper, size, fixed=fixed)
    deadline = time.thread_time() + 30

    def watch(*_):
        assert time.thread_time() < deadline

    planning.check(lifetimes, planning.solve(lifetimes, time_limit=0, progress=watch).offsets)
