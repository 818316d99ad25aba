"""Holds the public surface against the listings beside this file, one promise to a line.

To promise something new, run `python -m compatibility.surface` in tests/. It never drops a line,
except a signature that a longer one extends.
"""

import re
import sys
import tomllib
from pathlib import Path

from compatibility import c_surface, command_surface, python_surface
from support import ROOT

from allocator.training._ops import BUILT_IN

LISTINGS = Path(__file__).with_name("listings")


def other_names():
    """Those that users write in their environments, packages and models."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yield f"distribution {project['name']}"
    for_users = [name for name in project["optional-dependencies"] if name not in ("bench", "test")]
    yield from (f"extra {name}" for name in for_users)
    yield from (f"program {name}" for name in project["scripts"])
    yield from (f"operator {name}" for name in BUILT_IN if not name.startswith("allocator."))
    for pattern in "allocator/**/*.py", "allocator/**/*.pyx", "src/*/*.cpp":
        text = "".join(path.read_text() for path in ROOT.glob(pattern))
        yield from (f"variable {x}" for x in re.findall(r'"(ALLOCATOR_(?!RUN_)\w+)"', text))
        yield from (f"entry point group {x}" for x in re.findall(r'group="([\w.]+)"', text))


FACTS = {
    "c": c_surface.facts,
    "commands": command_surface.options,
    "json": command_surface.json_keys,
    "names": other_names,
    "python": python_surface.facts,
}


def promised(name):
    return set((LISTINGS / f"{name}.txt").read_text().splitlines())


def broken(name, present):
    """The lines of a listing that no longer hold."""
    return sorted(
        old
        for old in promised(name) - present
        if name != "python" or not any(python_surface.extends(new, old) for new in present)
    )


def add_to_listings():
    for name, facts in FACTS.items():
        present = set(facts())
        if lost := broken(name, present):
            sys.exit("\n  ".join([f"{name}.txt promises what no longer holds:", *lost]))
        for line in sorted(present - promised(name)):
            print(f"{name}.txt: {line}")
        ordered = sorted(present, key=lambda line: line.removeprefix("class "))
        (LISTINGS / f"{name}.txt").write_text("".join(f"{line}\n" for line in ordered))


if __name__ == "__main__":
    add_to_listings()
