"""Runs each test of tests/native in a process of its own, plain and under the sanitizers."""

import re

import pytest
from flavours import FLAVOURS, run_program
from support import TESTS


def names_for(flavour):
    for path in sorted(TESTS.glob("native/*.cpp")):
        source = path.read_text()
        only = re.search(r"^#ifdef __SANITIZE_(\w+)__", source, re.MULTILINE)
        if only is None or only[1].lower() == flavour:
            yield from re.findall(r"^TEST\((\w+)", source, re.MULTILINE)


@pytest.mark.parametrize(
    ("flavour", "name"), [(flavour, name) for flavour in FLAVOURS for name in names_for(flavour)]
)
def test_native(tmp_path, flavour, name):
    run_program(flavour, "native_tests", name, cwd=tmp_path)
