"""Runs each test of tests/native in a process of its own, plain and under the sanitizers."""

import re

import pytest
from flavours import FLAVOURS, run_program
from markers import full
from support import TESTS


def cases():
    """Yields each flavour with each test that it compiles.

    `make test` runs every test under ASan, and the files that start threads under TSan too. The
    plain build, in which the long tests try ten to fifty times as much, is left to the full run.
    """
    for flavour in FLAVOURS:
        for path in sorted(TESTS.glob("native/*.cpp")):
            source = path.read_text()
            only = re.search(r"^#ifdef __SANITIZE_(\w+)__", source, re.MULTILINE)
            if only and only[1].lower() != flavour:
                continue
            is_quick = flavour == "address" or (flavour == "thread" and "std::thread" in source)
            for name in re.findall(r"^TEST\((\w+)", source, re.MULTILINE):
                yield (flavour, name) if is_quick else full(flavour, name)


@pytest.mark.parametrize(("flavour", "name"), list(cases()))
def test_native(tmp_path, flavour, name):
    run_program(flavour, "native_tests", name, cwd=tmp_path)
