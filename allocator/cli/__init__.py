"""The `allocator` command. Exit status: 0 for success, 1 for a negative answer, 2 for bad input."""

import argparse
import sys
import warnings
from collections.abc import Sequence

import allocator
from allocator.cli import check, compare, devices, plan, program, replay, report, run, train

_COMMANDS = {
    "run": run,
    "compare": compare,
    "devices": devices,
    "plan": plan,
    "check": check,
    "replay": replay,
    "report": report,
    "train": train,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "allocator", description="One memory arena for NumPy, PyTorch and ONNX Runtime."
    )
    parser.add_argument("--version", action="version", version=allocator.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        summary = command.__doc__
        command.configure(
            commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )

    words = list(sys.argv[1:] if argv is None else argv)
    arguments = argparse.Namespace()
    if words and words[0] in ("run", "compare"):
        words, arguments.program = program.split(words)
    parser.parse_args(words, arguments)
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
        allocator.DeviceUnavailableError,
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
