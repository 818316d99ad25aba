"""Tells of a module's import as soon as it has finished."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """A finder that finds nothing itself, but sees what the others find for the wanted."""

    def __init__(self, is_wanted: Callable[[str], bool], imported: Callable[[str], None]) -> None:
        self._is_wanted = is_wanted
        self._imported = imported

    def start(self) -> None:
        # The watcher is never removed, because another thread's import might then skip a finder.
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self._is_wanted(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _TellingLoader(spec, self._imported)  # type: ignore[assignment]
                return spec
        return None


class _TellingLoader:
    def __init__(self, spec: ModuleSpec, imported: Callable[[str], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._imported = imported

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader  # The module must see its real loader.
        self._loader.exec_module(module)
        self._imported(self._spec.name)
