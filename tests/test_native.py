"""Runs each test of tests/native in a process of its own."""

import re

import pytest
from support import TESTS, run

NAMES = [
    name
    for path in sorted(TESTS.glob("native/*.cpp"))
    for name in re.findall(r"^TEST\((\w+)", path.read_text(), re.MULTILINE)
]


@pytest.mark.parametrize("name", NAMES)
def test_native(cmake_build, tmp_path, name):
    run(cmake_build / "tests/native/native_tests", name, cwd=tmp_path)
