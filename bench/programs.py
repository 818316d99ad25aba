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
SETS = {"dense": WORKLOADS, "everyday": WORKLOADS / "everyday", "assorted": WORKLOADS / "assorted"}
#: These stay out of both means.
CONTROLS = ("np_small", "torch_sparse")
#: These stay out of the mean speed, because the peers buy their speed there with memory.
RSS_ONLY = ("sparse_masks",)
#: A fixed cost of this size would make any small program look like the worst.
ALLOWANCE_MIB = 16


class Step(NamedTuple):
    seconds: float
    peak_mib: float
    result: str


class Score(NamedTuple):
    """How one contender did on one program, against glibc."""

    speed: float
    rss: float
    peak_mib: float
    glibc_peak_mib: float

    @property
    def rss_past_allowance(self) -> float:
        return (self.peak_mib - ALLOWANCE_MIB) / self.glibc_peak_mib


#: Scores, by the name of the program and then of the contender.
Table = dict[str, dict[str, Score]]


def checkout_of(name: str, options: argparse.Namespace) -> Path:
    return options.baseline if name == "baseline" else peers.CHECKOUT


def start(name: str, workload: Path, threads: int, options: argparse.Namespace) -> subprocess.Popen:
    checkout = checkout_of(name, options)
    environment = os.environ | peers.environment(name, options.peers)
    environment |= peers.importing_from(checkout)
    environment |= {f"{pool}_NUM_THREADS": str(threads) for pool in ("OMP", "OPENBLAS", "MKL")}
    environment["OMP_WAIT_POLICY"] = "passive"  # A waiting contender must not spin.
    command = [*peers.python(name), peers.BENCH / "serve_steps.py", workload, str(threads)]
    pipe = subprocess.PIPE
    # `python -m allocator` looks in the working directory before it looks on PYTHONPATH.
    return subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, env=environment, cwd=checkout
    )


def race(children: dict[str, subprocess.Popen], options: argparse.Namespace) -> dict[str, Score]:
    steps: dict[str, list[Step]] = {name: [] for name in children}
    for i in range(WARM_UP + options.rounds):
        for name in random.sample(list(children), len(children)):
            print(i, file=children[name].stdin, flush=True)
            if not (reply := children[name].stdout.readline()):
                sys.exit(f"{name} ended with status {children[name].wait()}")
            steps[name].append(Step(*json.loads(reply)))

    base, scores = steps["glibc"], {}
    for name, own in steps.items():
        library = children[name].communicate()[0].strip()
        peers.require_active(name, library, checkout_of(name, options))
        if [step.result for step in own] != [step.result for step in base]:
            sys.exit(f"{name} changed the results")
        paired = [b.seconds / o.seconds for b, o in zip(base, own, strict=True)]
        peak, base_peak = own[-1].peak_mib, base[-1].peak_mib
        scores[name] = Score(statistics.median(paired[WARM_UP:]), peak / base_peak, peak, base_peak)
    del scores["glibc"]
    return scores


def measure(workload: Path, threads: int, options: argparse.Namespace) -> dict[str, Score]:
    """Returns each contender's medians over the races that it ran in."""
    runs = defaultdict(list)
    for rival in (options.rivals or ["allocator"]) * options.repeat:
        with contextlib.ExitStack() as stack:
            children = {
                name: stack.enter_context(start(name, workload, threads, options))
                for name in dict.fromkeys(("glibc", "allocator", rival))
            }
            for name, score in race(children, options).items():
                runs[name].append(score)
    return {
        name: Score(*map(statistics.median, zip(*own, strict=True))) for name, own in runs.items()
    }


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_heading(title: str, label: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(label, *columns)
    print(f"|---|{'--:|' * len(columns)}")


def print_means(table: Table, names: list[str]) -> None:
    sized = [program for program in table if program not in CONTROLS]
    timed = [program for program in sized if program not in RSS_ONLY]
    if not timed:
        return
    mean = statistics.geometric_mean
    cells = [
        f"{mean(table[program][name].speed for program in timed):.2f} / "
        f"{mean(table[program][name].rss for program in sized):.2f}"
        for name in names
    ]
    counts = len(sized) if timed == sized else f"{len(timed)} / {len(sized)}"
    print_row(f"Geometric mean of {counts}", *cells, "")


def print_worst(table: Table, names: list[str]) -> None:
    def slowest(name: str) -> str:
        program = min(table, key=lambda program: table[program][name].speed)
        return f"{table[program][name].speed:.2f} ({program})"

    def largest(name: str, ratio: str) -> str:
        program = max(table, key=lambda program: getattr(table[program][name], ratio))
        score = table[program][name]
        sizes = f"{score.peak_mib:,.0f} MiB against {score.glibc_peak_mib:,.0f}"
        return f"{getattr(score, ratio):.2f} ({program}, {sizes})"

    print_row("Speed-up", *map(slowest, names))
    for label, ratio in ("", "rss"), (f" less {ALLOWANCE_MIB} MiB", "rss_past_allowance"):
        print_row(f"Peak RSS{label}", *(largest(name, ratio) for name in names))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", type=Path, help="files to run in place of the sets")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    peers.add_option(parser.add_argument)
    peers.add_baseline_option(parser.add_argument)
    rivals = [name for name in (*peers.LIBRARIES, *peers.OUR_OPTIONS) if name != "baseline"]
    parser.add_argument("--rivals", nargs="*", choices=rivals, default=list(peers.LIBRARIES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--repeat", type=int, default=1)
    options = parser.parse_args()
    if min(options.rounds, options.repeat, *options.threads) < 1:
        parser.error("--threads, --rounds and --repeat must be 1 or more")
    for workload in options.workloads:
        if not workload.is_file():
            parser.error(f"{workload} is not a file")
    options.rivals = ["baseline"] * bool(options.baseline) + options.rivals
    return options


def main() -> None:
    options = parse_options()
    sets = {name: sorted(SETS[name].glob("*.py")) for name in options.sets}
    if options.workloads:
        sets = {"chosen": [workload.resolve() for workload in options.workloads]}
    names = list(dict.fromkeys(["allocator", *options.rivals]))
    for threads in options.threads:
        everything: Table = {}
        for set_name, workloads in sets.items():
            title = f"Speed-up / peak RSS against glibc, {set_name} programs, threads: {threads}"
            print_heading(title, "Workload", *names, "glibc, MiB")
            table: Table = {}
            for workload in workloads:
                row = table[workload.stem] = measure(workload, threads, options)
                cells = (f"{row[name].speed:.2f} / {row[name].rss:.2f}" for name in names)
                print_row(workload.stem, *cells, f"{row['allocator'].glibc_peak_mib:,.0f}")
            print_means(table, names)
            everything |= table
        print_heading(f"The worst single program, threads: {threads}", "Against glibc", *names)
        print_worst(everything, names)


if __name__ == "__main__":
    main()
