"""What has been promised still holds, and nothing becomes public without being listed."""

import inspect
from pathlib import Path

import pytest
from compatibility import python_surface, surface
from support import run

import allocator


@pytest.mark.parametrize("name", surface.FACTS)
def test_the_surface_is_as_listed(name):
    present = set(surface.FACTS[name]())
    assert surface.broken(name, present) == [], "users rely on these: bring them back"
    unlisted = sorted(present - surface.promised(name))
    assert unlisted == [], "make these private, or promise them for good: see surface.py"


def test_a_public_module_shows_nothing_of_ours_beyond_its_list():
    for module in python_surface.public_modules():
        if hasattr(module, "__path__"):
            for name, value in vars(module).items():
                if not name.startswith("_") and not inspect.ismodule(value):
                    is_ours = getattr(value, "__module__", "").startswith("allocator")
                    assert name in module.__all__ or not is_ours, f"{module.__name__}.{name}"


def test_an_error_goes_by_its_public_name():
    for module in python_surface.public_modules():
        for value in (getattr(module, name) for name in module.__all__):
            if inspect.isclass(value) and issubclass(value, Exception):
                assert value.__module__ == module.__name__, value


@pytest.mark.parametrize(
    ("new", "takes_old_calls"),
    [
        ("f(a, b=1, c=2, *, k=3)", True),
        ("f(a, b=1, *, j=2, k=3)", True),
        ("f(a, b=1, *, j, k=3)", False),
        ("f(a, c=2, b=1, *, k=3)", False),
        ("f(a, b=2, *, k=3)", False),
        ("f(x, b=1, *, k=3)", False),
        ("f(a, *, b=1, k=3)", False),
        ("f(a, b=1)", False),
        ("g(a, b=1, *, k=3)", False),
        ("f", False),
    ],
)
def test_a_signature_may_only_gain_optional_arguments(new, takes_old_calls):
    assert python_surface.extends(new, "f(a, b=1, *, k=3)") == takes_old_calls


def test_a_cpp_program_for_the_first_release_compiles():
    source = Path(__file__).with_name("client.cpp")
    run("g++", "-std=c++17", "-fsyntax-only", f"-I{allocator.get_include()}", source)
