"""What `allocator run` leaves in the program's interpreter."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, run

COMMAND = Path(sys.executable).with_name("allocator"), "run"


@pytest.mark.parametrize(
    ("file", "module"),
    [
        ("allocator.py", "allocator"),
        ("allocator/__init__.py", "allocator"),
        ("json.py", "json"),
        ("copy.py", "copy"),
    ],
)
def test_a_program_keeps_its_own_module_and_gets_its_report(tmp_path, file, module):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("mark = 'local'")
    code = f"import {module}, numpy; print({module}.mark, numpy.ones(1 << 20).size)"
    result = run(*COMMAND, "--json", "-c", code, cwd=tmp_path)
    assert result.stdout == f"local {1 << 20}\n"
    assert json.loads(result.stderr)["stats"]["numpy_allocated_bytes"] >= 8 << 20


def test_a_program_in_the_checkout_gets_the_package_that_hooked_it():
    code = "import allocator, numpy; print(allocator.hooks.status()['numpy'].state)"
    assert run(*COMMAND, "-c", code, cwd=ROOT).stdout == "hooked\n"


def test_a_program_that_is_only_hooked_loads_one_binding(tmp_path):
    """Each extension module costs memory, which a small program notices."""
    code = """if True:
        import sys
        files = [getattr(m, "__file__", "") for n, m in sys.modules.items() if "allocator" in n]
        print(*(file.split("/")[-1].split(".")[0] for file in files if file.endswith(".so")))
        import allocator
        # Every name loads now, as a later import could meet a fork or the interpreter's shutdown.
        assert set(allocator.__all__) <= vars(allocator).keys()
        import numpy
        with allocator.using(allocator.Arena()) as arena:
            numpy.ones(1000)
        assert arena.stats().allocations > 0 and allocator.hooks.status()["numpy"].state == "hooked"
    """
    assert run(*COMMAND, "-c", code, cwd=tmp_path).stdout == "_native\n"


def test_a_program_with_no_options_keeps_its_own_allocator_module(tmp_path):
    (tmp_path / "allocator.py").write_text("mark = 'local'")
    code = """if True:
    import allocator, numpy
    core = numpy.core if numpy.__version__.startswith("1.") else numpy._core
    print(allocator.mark, core.multiarray.get_handler_name())
    """
    assert run(*COMMAND, "-c", code, cwd=tmp_path).stdout == "local allocator\n"


def test_our_thread_is_gone_when_the_program_forks():
    """From 3.12 on, Python counts the threads just after a fork, and warns."""
    code = """if True:
        import os, numpy
        numpy.ones(1 << 22)
        count = lambda: print(len(os.listdir("/proc/self/task")), flush=True)
        os.register_at_fork(before=count, after_in_parent=count)
        os.fork()
    """
    result = run(*COMMAND, "-c", code, env={"OPENBLAS_NUM_THREADS": "1"})
    assert (result.stdout, result.stderr) == ("2\n1\n", "")


def test_sources_that_are_not_built_say_so(tmp_path):
    shutil.copytree(
        ROOT / "allocator", tmp_path / "allocator", ignore=shutil.ignore_patterns("*.so", "*.pyc")
    )
    result = run(sys.executable, "-S", "-c", "import allocator", cwd=tmp_path, status=1)
    assert "holds allocator's sources, which are not built" in result.stderr.splitlines()[-1]
