"""How `run` and `compare` start the user's program.

It gets a real interpreter of its own, so it cannot tell the difference. The arena comes in through
a `sitecustomize` on PYTHONPATH, which also reaches the workers that it spawns.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import allocator
from allocator import _startup

USAGE = "%(prog)s [options] (SCRIPT | -m MODULE | -c CODE) [ARG ...]"

_STARTUP_FOLDER = str(Path(__file__).resolve().with_name("startup"))
_OPTIONS_WITH_VALUES = ("--limit", "--idle-delay", "--frameworks", "--repeat", "--trace")


def add_arena_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = USAGE
    parser.add_argument(
        "--limit", metavar="SIZE", help="the most for each process's arena, as 8GiB or 50%%"
    )
    parser.add_argument(
        "--idle-delay",
        type=float,
        metavar="SECONDS",
        help="give idle memory back within this time (default 5; inf for never)",
    )
    parser.add_argument(
        "--no-huge-pages", action="store_true", help="for large tensors that are sparsely written"
    )
    parser.add_argument(
        "--frameworks",
        metavar="NAMES",
        help="hook these of numpy,torch,onnxruntime (the default),cupy,torch.cuda",
    )


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Parts a command and its options from the program, whose arguments argparse must not see."""
    i = 1
    while i < len(words) and words[i] != "--" and words[i].startswith(("--", "-h")):
        i += 2 if words[i] in _OPTIONS_WITH_VALUES else 1
    return words[:i], words[i + 1 :] if words[i : i + 1] == ["--"] else words[i:]


def command(program: list[str]) -> list[str]:
    if not program or program in (["-m"], ["-c"]):
        raise ValueError("name the program: SCRIPT, -m MODULE or -c CODE")
    first = program[0]
    if first.startswith("-") and first != "-" and not first.startswith(("-m", "-c")):
        raise ValueError(
            f"unknown option {first}; give Python's own as `python {first} -m allocator`"
        )
    if not first.startswith("-") and not Path(first).exists():
        raise ValueError(f"cannot open {first!r}: no such file")
    if sys.flags.no_site:
        raise ValueError("the arena is installed by the site module, which -S turns off")

    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # These two would ignore our PYTHONPATH; plain_environment() has their effect instead.
    flags = [flag for flag in flags if flag not in ("-E", "-I")]
    flags += ["-s", "-P"] if sys.flags.isolated else []
    for name, value in sys._xoptions.items():
        flags += ["-X", name if value is True else f"{name}={value}"]
    flags += ["-u"] if getattr(sys.__stdout__, "write_through", False) else []
    return [sys.executable, *flags, *program]


def plain_environment() -> dict[str, str]:
    ignored = (_startup.PREFIX, "PYTHON") if sys.flags.ignore_environment else _startup.PREFIX
    return {name: value for name, value in os.environ.items() if not name.startswith(ignored)}


def arena_environment(arguments: argparse.Namespace) -> dict[str, str]:
    settings = _startup.Settings(
        frameworks=arguments.frameworks,
        limit=arguments.limit,
        idle_delay=arguments.idle_delay,
        huge_pages=not arguments.no_huge_pages,
    )
    # Tried here, where a mistake can still stop the run.
    settings.install()
    allocator.uninstall()

    environment = plain_environment()
    others = environment.get("PYTHONPATH")
    environment["PYTHONPATH"] = _STARTUP_FOLDER + (os.pathsep + others if others else "")
    return environment | settings.to_environment()
