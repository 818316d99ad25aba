"""Finds a command as a shell would, and works out which interpreter will run it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from allocator import _startup

_BINARY = b"\x7fELF"
_PYTHON = re.compile(r"(python|pypy)[\d.]*[dt]*")
#: pip and uv write this where the interpreter's path is too long for `#!`, or has a space in it.
_LAUNCHER = re.compile(r"""#!/bin/sh\n'''exec' (.+) "\$0" "\$@"\n""")
#: uv's relocatable environments name the launcher's own folder in this way.
_OWN_FOLDER = '"$(dirname -- "$(realpath -- "$0")")"'


def find(name: str) -> str | None:
    """Returns the command that `name` stands for, or None if Python itself should open it."""
    path = Path(name)
    if path.is_dir() and any((path / f"__main__.{end}").exists() for end in ("py", "pyc")):
        return None
    if path.exists() and not path.is_dir():
        is_command = os.sep in name and path.is_file() and os.access(path, os.X_OK)
        return name if is_command and _is_not_python_source(path) else None
    found = shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))
    if found is None and not path.exists():
        where = "" if os.sep in name else ", and no such command on PATH"
        raise ValueError(f"cannot open {name!r}: no such file{where}")
    return found


def expand(command: str) -> list[str]:
    """Returns the words that run `command`. They begin with its interpreter if that is a Python."""
    head = _head(Path(command))
    if is_python(command) or head.startswith(_BINARY):
        return [command]
    if not head.startswith(b"#!"):
        return ["/bin/sh", command]
    words = _interpreter(Path(command))
    if not words or not is_python(words[0]):
        return [command]
    if (python := shutil.which(words[0])) is None:
        raise ValueError(f"{command} needs the interpreter {words[0]}, which was not found")
    return [python, *words[1:], command]


def is_python(command: str) -> bool:
    return command == sys.executable or _PYTHON.fullmatch(Path(command).name) is not None


def is_this_environment(python: str) -> bool:
    path, ours = Path(python), Path(sys.executable)
    if path.samefile(ours) and path.parent.samefile(ours.parent):
        return True
    # It may be a link or a wrapper that leads here, so only the interpreter itself can tell.
    question = [python, "-c", "import sys; sys.stdout.write(sys.prefix + ' ' + sys.version)"]
    answer = subprocess.run(question, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return os.fsdecode(answer.stdout) == _startup.THIS_PYTHON


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(4096)
    except PermissionError:
        return _BINARY  # Only a binary can run without being readable.


def _interpreter(script: Path) -> list[str]:
    text = os.fsdecode(_head(script))
    if launcher := _LAUNCHER.match(text):
        folder = shlex.quote(str(script.resolve().parent))
        line = launcher[1].replace(_OWN_FOLDER, folder)
        return [] if "$" in line else shlex.split(line)
    words = text[2:].partition("\n")[0].split() if text.startswith("#!") else []
    if words and Path(words[0]).name == "env":
        return words[2:] if words[1:2] == ["-S"] else words[1:]
    return words


def _is_not_python_source(path: Path) -> bool:
    words = _interpreter(path)
    is_foreign_script = bool(words) and not is_python(words[0]) and path.suffix != ".py"
    return is_foreign_script or _head(path).startswith(_BINARY)
