"""Time a Python program and measure its memory, without and with the arena."""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from allocator._sizes import format_size
from allocator.cli import _program

_SHOWN_ERROR_BYTES = 4000

# A process's peak RSS starts from its parent's, so the parent must be smaller than any program.
_METER = f"""
import posix, sys, time
output, *command = sys.argv[1:]
redirect = [(posix.POSIX_SPAWN_DUP2, int(output), 1)]
start = time.perf_counter()
child = posix.posix_spawn(
    command[0], command, posix.environ, file_actions=redirect,
    setsigdef={[int(number) for number in _program.IGNORED_SIGNALS]},
)
_, status, used = posix.wait4(child, 0)
print([
    posix.waitstatus_to_exitcode(status),
    time.perf_counter() - start,
    used.ru_utime + used.ru_stime,
    used.ru_maxrss * 1024,
    used.ru_minflt + used.ru_majflt,
])
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_rss_bytes: float
    page_faults: float


class ProgramError(Exception):
    """The program did not end with status 0."""


def configure(parser: argparse.ArgumentParser) -> None:
    _program.add_arena_options(parser)
    parser.add_argument(
        "--repeat", type=int, default=1, metavar="N", help="run each N times, and take medians"
    )
    parser.add_argument("--json", action="store_true", help="report as JSON")


def execute(arguments: argparse.Namespace) -> int:
    if arguments.repeat < 1:
        raise ValueError(f"--repeat must be 1 or more, not {arguments.repeat}")
    if arguments.program[:1] == ["-"]:
        raise ValueError("a program on standard input cannot be run twice; save it as a file")
    program = _program.resolve(arguments.program)
    if program.obstacle is not None:
        raise ValueError(f"{arguments.program[0]} would run without the arena: {program.obstacle}")
    # The arena goes first, so that a cold disk cache cannot flatter it.
    sides = {"with": _program.arena_environment(arguments), "without": _program.plain_environment()}
    _program.warn_of(program, arguments.program[0], sides["with"])
    costs: dict[str, list[Cost]] = {side: [] for side in sides}
    outputs = set()
    for _ in range(arguments.repeat):
        for side, environment in sides.items():
            try:
                cost, output = _measure(program.command, environment)
            except ProgramError as error:
                print(f"allocator compare: {side} the arena, {error}", file=sys.stderr)
                return 1
            costs[side].append(cost)
            outputs.add(output)

    plain, ours = (
        Cost(*map(statistics.median, zip(*costs[side], strict=True)))
        for side in ("without", "with")
    )
    if arguments.json:
        report = {
            "without": plain._asdict(),
            "with": ours._asdict(),
            "speedup": plain.seconds / ours.seconds,
            "rss_ratio": ours.peak_rss_bytes / plain.peak_rss_bytes,
            "same_output": len(outputs) == 1,
        }
        print(json.dumps(report, indent=2))
    else:
        _print_table(plain, ours)
        print("The output was the same." if len(outputs) == 1 else "The output differed.")
    return 0


def _measure(command: list[str], environment: dict[str, str]) -> tuple[Cost, bytes]:
    """Returns the cost of one run, and a digest of what it printed."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        meter = [sys.executable, "-I", "-S", "-c", _METER, str(output.fileno()), *command]
        reading = subprocess.run(
            meter,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            pass_fds=[output.fileno()],
            check=False,
        ).stdout
        # The meter prints nothing if the program cannot be started.
        code, *figures = json.loads(reading or "[127]")
        if code != 0:
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - _SHOWN_ERROR_BYTES))
            ending = f"ended with status {code}" if code > 0 else f"was killed by signal {-code}"
            text = errors.read().decode(errors="replace")
            raise ProgramError(f"the program {ending}\n{text}".rstrip())
        output.seek(0)
        return Cost(*figures), hashlib.file_digest(output, "sha256").digest()


def _print_table(plain: Cost, ours: Cost) -> None:
    rows: dict[str, Callable[[float], str]] = {
        "time": "{:.2f} s".format,
        "CPU time": "{:.2f} s".format,
        "peak RSS": lambda count: format_size(int(count)),
        "page faults": "{:,.0f}".format,
    }
    print(f"{'':12}{'without':>12}{'with arena':>12}{'ratio':>8}")
    for (label, show), before, after in zip(rows.items(), plain, ours, strict=True):
        ratio = f"{after / before:.2f}x" if before else "-"
        print(f"{label:12}{show(before):>12}{show(after):>12}{ratio:>8}")
