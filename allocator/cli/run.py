"""Run a Python program with NumPy, PyTorch and ONNX Runtime on one arena."""

import argparse
import os
from typing import NoReturn

from allocator import _startup
from allocator.cli import program


def configure(parser: argparse.ArgumentParser) -> None:
    program.add_arena_options(parser)
    parser.add_argument("--stats", action="store_true", help="report on standard error at exit")
    parser.add_argument("--json", action="store_true", help="the same, as one line of JSON")


def execute(arguments: argparse.Namespace) -> NoReturn:
    command = program.command(arguments.program)
    environment = program.arena_environment(arguments)
    if arguments.stats or arguments.json:
        environment |= _startup.ask_for_report("json" if arguments.json else "text")
    os.execve(command[0], command, environment)
