"""A time limit bounds a solve. CPU time cannot outrun the clock, however busy the machine is."""

import time

import pytest
from planning.problems import constrained, endless, scattered

from allocator import planning

PROBLEMS = {
    "small and hard": endless,
    "crowded": lambda: planning.Lifetimes(**scattered(4000, 0, life=1000)),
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
