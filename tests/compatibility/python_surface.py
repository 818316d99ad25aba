"""The public modules, and the names and signatures in them."""

import ast
import dataclasses
import enum
import importlib
import inspect
import pkgutil
import textwrap
import types
from pathlib import Path

import allocator

#: Callers get these from us, so how they are made is no promise.
RESULTS = {
    *("Buffer", "Stats", "Usage", "Hook", "Plan", "Overflow", "Replay", "Trace"),
    *("Hazard", "SimulatedGpu", "SimulatedStream"),
    *("Copy", "Explanation", "Fallback", "Graph", "Placement", "Report", "Tape", "Tensor"),
}
#: Python calls these, so their arguments are not ours to name.
SYNTAX = {"__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
PROTOCOLS = SYNTAX | {
    *("__array__", "__cuda_array_interface__", "__cuda_stream__"),
    *("__dlpack__", "__dlpack_device__"),
}


def public_modules(package=allocator):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", []), f"{package.__name__}."):
        if "._" not in found.name:
            yield from public_modules(importlib.import_module(found.name))


def facts():
    yield "allocator.__version__"
    for module in public_modules():
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from of_class(path, value)
            else:
                yield path + (signature_of(value) if inspect.isroutine(value) else "")


def of_class(path, kind):
    yield f"class {path}"
    for base in kind.__mro__[1:]:
        if is_public_base(base):
            yield f"{path} derives from {base.__name__}"
    if required := getattr(kind, "__abstractmethods__", None):
        yield f"{path} needs only {', '.join(sorted(required))}"
    if issubclass(kind, enum.Enum):
        yield from (f"{path}.{member.name} = {member.value}" for member in kind)
        return
    ours = [each for each in kind.__mro__ if each.__module__.startswith("allocator")]
    if kind.__name__ not in RESULTS and (arguments := constructor_of(kind, ours)):
        yield path + arguments
    for name in {name for each in ours for name in members_of(each)}:
        if not name.startswith("_") or name in PROTOCOLS:
            yield f"{path}.{name}{details_of(kind, name)}"


def is_public_base(base):
    if base.__module__.startswith("allocator"):
        return any(base.__name__ in module.__all__ for module in public_modules())
    return base.__name__ in ("IntEnum", "Module") or Exception in base.__mro__[1:]


def members_of(kind):
    yield from vars(kind)
    yield from inspect.get_annotations(kind)
    made = vars(kind).get("__init__")
    if isinstance(made, types.FunctionType) and not dataclasses.is_dataclass(kind):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(made)))):
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    yield name


def details_of(kind, name):
    member = inspect.getattr_static(kind, name, ...)
    if isinstance(member, staticmethod):
        return signature_of(member.__func__)
    if callable(member) and name not in SYNTAX:
        return signature_of(member, is_method=True)
    is_default = isinstance(member, int | str | None) and not dataclasses.is_dataclass(kind)
    return f" = {member!r}" if is_default else ""


def constructor_of(kind, ours):
    source = Path(inspect.getfile(kind))
    if source.suffix == ".so":  # Cython's constructors show no signature, so their stubs speak.
        stub = source.with_name(source.name.partition(".")[0] + ".pyi").read_text()
        exec(f"from __future__ import annotations\n{stub}", names := {})
        ours = [names[kind.__name__]]
    found = [vars(each).get(name) for each in ours for name in ("__init__", "__new__")]
    made = next(filter(None, found), None)
    return made and signature_of(getattr(made, "__func__", made), is_method=True)


def signature_of(function, is_method=False):
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    public = [
        parameter.replace(annotation=parameter.empty)
        for parameter in parameters
        if not (parameter.name.startswith("_") and parameter.kind == parameter.KEYWORD_ONLY)
    ]
    return str(inspect.Signature(public))


def extends(new, old):
    """Whether both are signatures of one function, and `new` takes every call that `old` took."""
    if new.partition("(")[:2] != (old.partition("(")[0], "(") or "(" not in old:
        return False
    now, then = parameters_in(new), parameters_in(old)
    positional = [each for each in then if each.kind < each.KEYWORD_ONLY]
    return (
        now[: len(positional)] == positional
        and all(each in now for each in then)
        and all(each.default is not each.empty for each in now if each not in then)
    )


def parameters_in(line):
    function = eval(f"lambda {line[line.index('(') + 1 : -1]}: None")
    return list(inspect.signature(function).parameters.values())
