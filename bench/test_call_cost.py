"""The cost of a free and an allocation through the C ABI, statistics on, beside the peers.

Each test compares two settings. Every contender is a live process of churn.cpp in each, and they
take short rounds in turn, so that a drifting machine treats them alike. pytest-benchmark times our
rounds in the first setting, and has all the medians in `extra_info`.
"""

import contextlib
import os
import statistics
import subprocess

import peers
import pytest

KiB, MiB = 1 << 10, 1 << 20
RIVALS = "glibc", *peers.LIBRARIES
ROUNDS, WARM_UP_ROUNDS, ROUND_NS = 40, 20, 10e6


@pytest.fixture(scope="session")
def checkouts(pytestconfig):
    baseline = pytestconfig.getoption("baseline")
    return {"allocator": peers.CHECKOUT} | ({"baseline": baseline} if baseline else {})


@pytest.fixture(scope="session")
def programs(checkouts):
    """Builds churn.cpp against the headers and the library of each checkout."""

    def build(name, checkout):
        home = (checkout / peers.CORE).parent
        linking = f"-L{home}", f"-Wl,-rpath,{home}", "-lallocator", "-pthread", "-ldl"
        return peers.build("churn.cpp", f"-I{checkout / 'include'}", *linking, suffix=f"-{name}")

    return {name: build(name, checkout) for name, checkout in checkouts.items()}


class Contender:
    def __init__(self, process):
        self.process, self.count, self.costs = process, 1000, []

    def run_round(self):
        print(self.count, file=self.process.stdin, flush=True)
        self.costs.append(float(self.process.stdout.readline()))
        self.count = int(ROUND_NS / self.costs[-1]) + 1


@pytest.fixture
def compare(benchmark, checkouts, programs, pytestconfig, record_property):
    def start(name, setting):
        environment = os.environ | peers.environment(name, pytestconfig.getoption("peers"))
        environment.pop("MALLOC_CONF", None)  # It would make untouched blocks resident.
        program = programs.get(name, programs["allocator"])
        command = [program, "allocator" if name in checkouts else name, *map(str, setting)]
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)
        stack.enter_context(process)
        library = process.stdout.readline().strip()
        peers.require_active(name, library, checkouts.get(name, peers.CHECKOUT))
        return Contender(process)

    def run(label, *settings):
        names = *checkouts, *RIVALS
        field = {name: [start(name, setting) for setting in settings] for name in names}
        first, *others = (contender for pair in field.values() for contender in pair)

        def run_others():
            for contender in reversed(others):
                contender.run_round()

        benchmark.pedantic(
            first.run_round, setup=run_others, rounds=ROUNDS, warmup_rounds=WARM_UP_ROUNDS
        )
        cells = {name: describe(*pair) for name, pair in field.items()}
        benchmark.extra_info["ns_per_pair"] = cells
        record_property(label, cells)

    with contextlib.ExitStack() as stack:
        yield run


def describe(first, second):
    a, b = first.costs[-ROUNDS:], second.costs[-ROUNDS:]
    ratio = statistics.median(y / x for x, y in zip(a, b, strict=True))
    return f"{statistics.median(a):,.0f} / {statistics.median(b):,.0f} ({ratio:.1f}x)"


@pytest.mark.parametrize("size", [64, 4 * KiB, 256 * KiB, 4 * MiB, 64 * MiB])
def test_one_thread_and_two(compare, size):
    compare(f"{size:,} B, 1 / 2 threads", *((size, 256, threads, "random") for threads in (1, 2)))


@pytest.mark.parametrize("size", [256, 4 * KiB])
@pytest.mark.parametrize("order", ["oldest", "random"])
def test_ten_times_the_live_blocks(compare, size, order):
    settings = ((size, live, 1, order) for live in (10**5, 10**6))
    compare(f"{size:,} B, 10^5 / 10^6 live, {order}", *settings)
