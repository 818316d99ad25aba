"""Speed and peak RSS of whole programs against glibc, beside the peers.

Every contender is a live process. They take one step each, in shuffled order, and the speed-up is
the median of the paired ratios, so a drifting machine cancels out. Peers join one at a time, since
a process that waits long for its turn starts to give its memory back.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import peers

WARM_UP = 3
WORKLOADS = peers.BENCH / "workloads"
#: Controls, which stay out of the mean.
APART = ("np_small", "torch_sparse")


class Step(NamedTuple):
    seconds: float
    peak_mib: float
    result: str


class Ratios(NamedTuple):
    speed: float
    rss: float


def start(name: str, workload: Path, threads: int, folder: Path | None) -> subprocess.Popen:
    environment = os.environ | peers.environment(name, folder)
    environment |= {f"{pool}_NUM_THREADS": str(threads) for pool in ("OMP", "OPENBLAS", "MKL")}
    environment["OMP_WAIT_POLICY"] = "passive"  # a waiting contender must not spin
    command = [*peers.python(name), peers.BENCH / "serve_steps.py", workload, str(threads)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)


def race(children: dict[str, subprocess.Popen], rounds: int) -> dict[str, Ratios]:
    steps: dict[str, list[Step]] = {name: [] for name in children}
    for i in range(WARM_UP + rounds):
        for name in random.sample(list(children), len(children)):
            print(i, file=children[name].stdin, flush=True)
            if not (reply := children[name].stdout.readline()):
                sys.exit(f"{name} ended with status {children[name].wait()}")
            steps[name].append(Step(*json.loads(reply)))

    base, ratios = steps["glibc"], {}
    for name, own in steps.items():
        peers.require_active(name, children[name].communicate()[0].strip())
        if [step.result for step in own] != [step.result for step in base]:
            sys.exit(f"{name} changed the results")
        paired = [b.seconds / o.seconds for b, o in zip(base, own, strict=True)]
        speed = statistics.median(paired[WARM_UP:])
        ratios[name] = Ratios(speed, own[-1].peak_mib / base[-1].peak_mib)
    del ratios["glibc"]
    return ratios


def measure(workload: Path, threads: int, options: argparse.Namespace) -> dict[str, Ratios]:
    """Each contender's medians over the races that it ran in."""
    runs = defaultdict(list)
    for rival in options.rivals * options.repeat:
        with contextlib.ExitStack() as stack:
            children = {
                name: stack.enter_context(start(name, workload, threads, options.peers))
                for name in dict.fromkeys(("glibc", "allocator", rival))
            }
            for name, ratios in race(children, options.rounds).items():
                runs[name].append(ratios)
    return {name: summarise(statistics.median, own) for name, own in runs.items()}


def summarise(average, rows: list[Ratios]) -> Ratios:
    return Ratios(*map(average, zip(*rows, strict=True)))


def print_row(label: str, row: dict[str, Ratios]) -> None:
    cells = " | ".join(f"{speed:.2f} / {rss:.2f}" for speed, rss in row.values())
    print(f"| {label} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", type=Path, default=sorted(WORKLOADS.glob("*.py")))
    peers.add_option(parser.add_argument)
    rivals = [*peers.LIBRARIES, *peers.OUR_OPTIONS]
    parser.add_argument("--rivals", nargs="+", choices=rivals, default=list(peers.LIBRARIES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--repeat", type=int, default=1)
    options = parser.parse_args()

    names = list(dict.fromkeys(["allocator", *options.rivals]))
    for threads in options.threads:
        print(f"\nSpeed-up / peak RSS against glibc, threads: {threads}\n")
        print(f"| Workload | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
        counted = []
        for workload in options.workloads:
            row = measure(workload, threads, options)
            print_row(workload.stem, row)
            counted += [] if workload.stem in APART else [row]
        if counted:
            mean = statistics.geometric_mean
            means = {name: summarise(mean, [row[name] for row in counted]) for name in names}
            print_row(f"Geometric mean of {len(counted)}", means)


if __name__ == "__main__":
    main()
