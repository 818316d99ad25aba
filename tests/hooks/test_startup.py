"""What `allocator run` leaves in the program's interpreter."""

import json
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
