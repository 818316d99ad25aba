"""Finding outside transformers and operators: in arguments, files, folders and entry points."""

import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from allocator._files import AnyPath
from allocator.training import _ops
from allocator.training._errors import TransformerError
from allocator.training._graph.transformers import STAGES, Rule, Transformer
from allocator.training._operator import Operator

TransformerSource: TypeAlias = Transformer | type[Transformer] | AnyPath


def find_transformers(
    sources: TransformerSource | Iterable[TransformerSource], installed: bool
) -> list[Transformer]:
    """Those given, in their order; then those of entry points, by name."""
    found = list(_transformers_in(sources, "transformers"))
    given = {type(transformer) for transformer in found}
    for origin, loaded in _entry_points("transformers", TransformerError) if installed else ():
        found += [each for each in _transformers_in(loaded, origin) if type(each) not in given]
    return found


def find_operators(
    given: Iterable[Operator], transformers: Iterable[Transformer], installed: bool
) -> dict[str, Operator]:
    """Of those that share a name the last holds: built in, installed, a transformer's, given."""
    found: list[Any] = list(_ops.BUILT_IN.values())
    for _, loaded in _entry_points("operators", ValueError) if installed else ():
        found += loaded if isinstance(loaded, Iterable) else [loaded]
    found += [*(operator for each in transformers for operator in each.operators), *given]
    for operator in found:
        if not isinstance(operator, Operator):
            raise TypeError(f"an operator is a training.Operator, not {operator!r:.60}")
    return {operator.name: operator for operator in found}


def _entry_points(kind: str, failure: type[Exception]) -> Iterator[tuple[str, Any]]:
    points = importlib.metadata.entry_points(group=f"allocator.{kind}")
    for point in sorted(points, key=lambda each: (each.name, each.value)):
        origin = f"entry point {point.name!r} ({point.value})"
        try:
            loaded = point.load()
        except Exception as error:
            raise failure(
                f"{origin} raised {type(error).__name__}: {error}; plugins=False leaves it out"
            ) from error
        yield origin, loaded


def _transformers_in(source: Any, origin: str) -> Iterator[Transformer]:
    if isinstance(source, type) and issubclass(source, Transformer):
        source = source()
    if isinstance(source, Transformer):
        yield _checked(source)
    elif isinstance(source, (str, os.PathLike)):
        path = Path(source)
        files = sorted(path.glob("[!_.]*.py")) if path.is_dir() else [path]
        if not files or not path.exists():
            raise TransformerError(f"{path} is neither a Python file nor a folder that holds any")
        for file in files:
            yield from _transformers_in(_listed_in(file), str(file))
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        for item in source:
            yield from _transformers_in(item, origin)
    else:
        raise TransformerError(f"{origin}: {source!r:.60} is not a Transformer or a path")


def _checked(transformer: Transformer) -> Transformer:
    if transformer.stage not in STAGES:
        fault = f"its stage is 'forward' or 'backward', not {transformer.stage!r}"
    elif not isinstance(transformer.level, int):
        fault = f"its level is an integer, not {transformer.level!r}"
    elif isinstance(transformer, Rule) and isinstance(transformer.op_types, str):
        fault = f"its op_types are a list, such as [{transformer.op_types!r}]"
    else:
        return transformer
    raise TransformerError(f"transformer {transformer.name!r}: {fault}")


def _listed_in(file: Path) -> Any:
    name = f"allocator_plugin_{file.stem}_{abs(hash(file.resolve())):x}"
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise TransformerError(f"{file} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Compiled afresh: cached bytecode misses an edit within the same second.
        exec(compile(file.read_bytes(), file, "exec"), module.__dict__)
    except Exception as error:
        del sys.modules[name]
        raise TransformerError(f"{file} raised {type(error).__name__}: {error}") from error
    if not hasattr(module, "TRANSFORMERS"):
        raise TransformerError(f"{file} must list its transformers in TRANSFORMERS")
    return module.TRANSFORMERS
