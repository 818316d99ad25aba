"""The `allocator` command. Exit status: 0 for success, 1 for a negative answer, 2 for bad input."""

import argparse
import sys
import warnings
from collections.abc import Sequence

import allocator
from allocator.cli import (
    _check,
    _compare,
    _devices,
    _plan,
    _program,
    _replay,
    _report,
    _run,
    _train,
)

__all__ = ["main"]

_COMMANDS = {
    "run": _run,
    "compare": _compare,
    "devices": _devices,
    "plan": _plan,
    "check": _check,
    "replay": _replay,
    "report": _report,
    "train": _train,
}


def _parser() -> argparse.ArgumentParser:
    # Options cannot be abbreviated, since a new option would change what one means.
    parser = argparse.ArgumentParser(
        "allocator",
        description="One memory arena for NumPy, PyTorch and ONNX Runtime.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=allocator.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        summary = command.__doc__
        command.configure(
            commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, by default the process's own, and returns its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = argparse.Namespace()
    if words and words[0] in ("run", "compare"):
        words, arguments.program = _program.split(words)
    _parser().parse_args(words, arguments)
    prefix = f"allocator {arguments.command}:"
    warnings.formatwarning = lambda text, *_, **__: (
        f"{prefix} warning: {str(text).removeprefix('allocator: ')}\n"
    )
    try:
        status: int = _COMMANDS[arguments.command].execute(arguments)
    except (
        ValueError,
        OSError,
        MemoryError,
        ModuleNotFoundError,
        allocator.DeviceError,
    ) as error:
        print(
            prefix,
            f"{error.filename}: {error.strerror}"
            if isinstance(error, OSError) and error.filename
            else error,
            file=sys.stderr,
        )
        return 2
    except KeyboardInterrupt:
        return 130
    return status
