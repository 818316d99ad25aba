import json
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from support import cli, run

from allocator.cli import main

SELF_DESCRIPTION = """
import pickle, signal, sys
class Local: pass
print(__name__, sys.argv, sys.path, sys.flags, globals().get("__file__"), __package__)
print(type(pickle.loads(pickle.dumps(Local()))), [signal.getsignal(n) for n in (2, 13, 15)])
print(repr(sys.stdin.read()))
"""


def in_full_run(*values):
    return [pytest.param(value, marks=pytest.mark.full) for value in values]


def assert_runs_as_python_does(folder, *program, flags=(), **options):
    options = {"status": None, "cwd": folder, "input": "from stdin", **options}
    theirs = run(sys.executable, *flags, *program, **options)
    ours = run(sys.executable, *flags, "-m", "allocator", "run", *program, **options)
    assert theirs.stdout or theirs.returncode
    assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout)
    assert ours.stderr == theirs.stderr


@pytest.mark.parametrize(
    "program", ["app/tool.py", "app", "-m app.tool", *in_full_run("-m app", "-mapp")]
)
def test_the_program_sees_what_it_would_under_python(tmp_path, program):
    (tmp_path / "app").mkdir()
    for name in ("tool.py", "__main__.py"):
        (tmp_path / "app" / name).write_text(SELF_DESCRIPTION)
    assert_runs_as_python_does(tmp_path, *program.split(), "--limit", "a b", "--", "-h", "")


@pytest.mark.parametrize("flag", ["-I", "-Xint_max_str_digits=0", *in_full_run("-O", "-Werror")])
def test_interpreter_flags_carry_over(tmp_path, flag):
    code = "import sys; print(__debug__, sys.path, sys.warnoptions, sys._xoptions)"
    assert_runs_as_python_does(tmp_path, "-c", code, flags=[flag], env={"PYTHONPATH": "/a:/b"})


@pytest.mark.parametrize(
    "ending",
    [
        "raise SystemExit(7)",
        "def f(): 1 / 0\nf()",
        *in_full_run("raise SystemExit('a message')", "raise KeyboardInterrupt"),
        *in_full_run("import os; os.abort()", "not valid python"),
    ],
)
def test_status_and_tracebacks_are_pythons(tmp_path, ending):
    (tmp_path / "script.py").write_text(ending)
    assert_runs_as_python_does(tmp_path, "script.py")


@pytest.mark.parametrize("program", ["main.py", "-m main"])
def test_the_programs_modules_hide_those_that_we_imported(tmp_path, program):
    (tmp_path / "dataclasses.py").write_text("mark = 'local'")
    (tmp_path / "main.py").write_text("import dataclasses; print(dataclasses.mark)")
    command = Path(sys.executable).with_name("allocator"), "run", *program.split()
    assert run(*command, cwd=tmp_path).stdout == "local\n"


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'customised'")
    code = "import sys; print(sys.modules['sitecustomize'].mark)"
    assert_runs_as_python_does(tmp_path, "-c", code, env={"PYTHONPATH": str(tmp_path)})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_reach_the_program(number):
    code = "import time; print(flush=True); time.sleep(60)"
    command = [Path(sys.executable).with_name("allocator"), "run", "-c", code]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as child:
        child.stdout.readline()
        child.send_signal(number)
    assert child.returncode == -number


def test_options_reach_the_arena():
    code = (
        "import allocator, numpy; a = allocator.default_arena(); print(a.idle_delay, a.huge_pages)"
    )
    options = "--idle-delay=inf", "--no-huge-pages", "--frameworks", "numpy,torch", "--limit=1 gb"
    result = cli("run", *options, "--json", "-c", code)
    report = json.loads(result.stderr)
    assert result.stdout == "None False\n"
    named = {name: state for name, state in report["hooks"].items() if state != "off"}
    assert named == {"numpy": "hooked", "torch": "waiting"}
    assert report["stats"]["limit_bytes"] == 10**9


@pytest.mark.parametrize(
    ("misuse", "fault"),
    [
        ("ctypes.pythonapi.Py_IncRef(ctypes.py_object(array))", None),
        ("ctypes.memset(address, 1, 101)", "overrun"),
        ("del array; ctypes.memset(address, 1, 1)", "after free"),
    ],
    ids=["kept to the end", "overrun", "write after free"],
)
def test_debug_finds_misuse_of_an_array(misuse, fault):
    code = "import ctypes, numpy; array = numpy.ones(100, 'u1'); address = array.ctypes.data; "
    code += misuse
    *faults, report = cli("run", "--debug", "--json", "-c", code).stderr.splitlines()
    assert json.loads(report)["stats"]["faults"] == len(faults) == (fault is not None)
    assert all(fault in line and "numpy" in line for line in faults)


@pytest.mark.parametrize("ending", ["worker", *in_full_run("child")])
def test_debug_finds_misuse_after_a_fork(ending):
    code = """if True:
        import ctypes, multiprocessing, numpy, os, sys
        def overrun():
            array = numpy.ones(100, "u1")
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(array))  # It is never freed.
            ctypes.memset(array.ctypes.data, 0, 101)
        if sys.argv[1] == "worker":
            multiprocessing.get_context("fork").Process(target=overrun).start()
        else:
            os.wait() if os.fork() else overrun()
    """
    (fault,) = cli("run", "--debug", "-c", code, ending).stderr.splitlines()
    assert "overrun: offset 100" in fault


def test_debug_ends_with_the_count_of_faults_that_it_did_not_show():
    code = "import ctypes, numpy\nfor a in map(numpy.ones, [9] * 25):"
    code += " ctypes.memset(a.ctypes.data, 0, 73)"
    assert cli("run", "--debug", "-c", code).stderr.splitlines()[-1] == "allocator: and 5 more"


def test_a_mistyped_debug_variable_is_refused():
    result = cli("run", "-c", "print(1)", env={"ALLOCATOR_DEBUG": "yes"}, status=2)
    assert result.stderr == "allocator run: ALLOCATOR_DEBUG must be 0 or 1\n"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "name the program"),
        ("missing.py", "cannot open 'missing.py'"),
        ("--limit lots -c print(1)", "'lots' is not a size"),
        ("--frameworks jax -c print(1)", "unknown framework 'jax'"),
        ("--idle-delay=-1 -c print(1)", "idle delay"),
        ("--limt=1G -c print(1)", "--limt"),
    ],
)
@pytest.mark.parametrize("command", ["run", "compare"])
def test_bad_input_stops_before_the_program_starts(command, words, cause, monkeypatch, capsys):
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setattr("os.execve", lambda *_: pytest.fail("the program was started"))
    with pytest.raises(SystemExit) as ending:
        sys.exit(main([command, *words.split()]))
    output, errors = capsys.readouterr()
    assert (ending.value.code, output) == (2, "")
    assert cause in errors
