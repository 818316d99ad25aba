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


def case(flavour, name):
    # Without a sanitizer these try ten to fifty times as many problems.
    slow = flavour == "plain" and name.startswith("search_agrees_with_brute_force")
    return pytest.param(flavour, name, marks=[pytest.mark.full] if slow else [])


@pytest.mark.parametrize(
    ("flavour", "name"),
    [case(flavour, name) for flavour in FLAVOURS for name in names_for(flavour)],
)
def test_native(tmp_path, flavour, name):
    run_program(flavour, "native_tests", name, cwd=tmp_path)
