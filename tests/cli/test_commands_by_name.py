"""`allocator run pytest`, and other commands that are not a file in the working directory."""

import json
import os
import signal
import sys
import venv
from pathlib import Path

import pytest
from support import cli, run

from allocator.cli import _program

BIN = Path(sys.executable).parent
TELL = "import sys; print('allocator.hooks' in sys.modules, *sys.argv[1:])\n"


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Writes an executable named `tool` into a folder on PATH."""
    (tmp_path / "bin").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)

    def write(text):
        (tool := tmp_path / "bin/tool").write_text(text)
        tool.chmod(0o755)
        return str(tool)

    return write


@pytest.fixture
def other_python(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    return tmp_path / "other/bin/python"


def test_pytest_runs_by_name_with_warnings_as_errors(tmp_path):
    (tmp_path / "pytest").mkdir()
    (tmp_path / "test_it.py").write_text(
        "import allocator\ndef test_it(): assert allocator.hooks.status()['numpy'].state != 'off'"
    )
    words = "run", "--json", "pytest", "-W", "error"
    result = cli(*words, cwd=tmp_path, env={"PATH": str(tmp_path)})
    assert "1 passed" in result.stdout
    assert json.loads(result.stderr)["total"]["processes"] >= 1


def test_our_own_warning_does_not_stop_a_program_that_makes_warnings_errors(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '99.0'")
    code = "import torch; print('went on')"
    result = cli("run", "-c", code, cwd=tmp_path, env={"PYTHONWARNINGS": "error"})
    assert result.stdout == "went on\n"
    assert result.stderr.startswith("allocator: torch keeps its own allocator")


@pytest.mark.parametrize(
    "head",
    [
        f"#!{sys.executable}",
        "#!/usr/bin/env python",
        f"#!/bin/sh\n'''exec' \"{sys.executable}\" \"$0\" \"$@\"\n' '''",
    ],
    ids=["path", "env", "launcher"],
)
def test_a_script_of_this_environment_is_given_to_its_interpreter(command, monkeypatch, head):
    monkeypatch.setenv("PATH", str(BIN), prepend=os.pathsep)
    tool = command(f"{head}\n{TELL}")
    (python, *_, script, argument), obstacle, is_python = _program.resolve(["tool", "--stats"])
    assert (Path(python).parent, script, argument) == (BIN, tool, "--stats")
    assert (obstacle, is_python) == (None, True)


@pytest.mark.parametrize("file", ["tool", "tool/__main__.py"])
def test_the_working_directory_comes_before_path(command, file):
    command("#!/bin/sh\n")
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(TELL)
    python, *_, script = _program.resolve(["tool"]).command
    assert (python, script) == (sys.executable, "tool")


@pytest.mark.parametrize("python", ["python", sys.executable], ids=["name", "path"])
def test_python_itself_is_a_command(python):
    result = cli("run", python, "-O", "-c", TELL, "a", env={"PATH": str(BIN)})
    assert (result.stdout, result.stderr) == ("True a\n", "")


@pytest.mark.parametrize(
    ("words", "flag"),
    [("-I x.py", "-I"), ("-W error -uE", "-E"), ("-Xdev -Sc1", "-S"), ("-m x -I", None)],
)
def test_options_that_would_skip_the_arena_are_found(words, flag):
    obstacle = _program.resolve([sys.executable, *words.split()]).obstacle
    assert obstacle is None if flag is None else f"option {flag} " in obstacle


def test_a_script_of_another_environment_runs_with_a_warning(command, other_python):
    command(f"#!{other_python}\n{TELL}")
    result = cli("run", "tool", "a")
    assert result.stdout == "False a\n"
    (warning,) = result.stderr.splitlines()
    assert f"runs without the arena: {other_python} belongs to another environment" in warning
    assert "would run without the arena" in cli("compare", "tool", status=2).stderr


def test_a_shell_script_is_told_which_of_its_interpreters_have_the_arena(command, other_python):
    command(f'#!/bin/sh\n{sys.executable} -c "{TELL}"\n{other_python} -c "{TELL}"\n')
    result = cli("run", "tool")
    assert result.stdout == "True\nFalse\n"
    first, second = result.stderr.splitlines()
    assert "tool is not a Python program" in first
    assert second.startswith(f"allocator: {other_python} is another environment's")


def test_a_binary_does_not_inherit_the_signals_that_python_ignores():
    words = "grep", "SigIgn", "/proc/self/status"
    result = cli("run", *words)
    assert result.stdout == run(*words).stdout
    assert not int(result.stdout.split()[1], 16) >> (signal.SIGPIPE - 1) & 1


def test_a_missing_interpreter_is_named(command):
    command("#!/gone/bin/python\n")
    with pytest.raises(ValueError, match="needs the interpreter /gone/bin/python"):
        _program.resolve(["tool"])


def test_compare_takes_a_command(command):
    command(f"#!{sys.executable}\n{TELL}")
    assert json.loads(cli("compare", "--json", "tool").stdout)["same_output"] is False
