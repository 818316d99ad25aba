"""What `allocator run` tells the interpreter that it starts, and what that then does."""

import atexit
import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import allocator
from allocator import hooks
from allocator._sizes import format_size
from allocator.hooks._frameworks import ON_GPU

PREFIX = "ALLOCATOR_RUN_"


class Settings(NamedTuple):
    frameworks: str | None = None
    limit: str | None = None
    idle_delay: float | None = None
    huge_pages: bool = True

    def install(self) -> None:
        names = None if self.frameworks is None else self.frameworks.replace(",", " ").split()
        huge_pages = None if self.huge_pages else False  # a default needs no Arena object
        hooks.install(names, limit=self.limit, idle_delay=self.idle_delay, huge_pages=huge_pages)

    def to_environment(self) -> dict[str, str]:
        values = self._asdict() | {"python": sys.prefix + " " + sys.version}
        return {PREFIX + k.upper(): str(v) for k, v in values.items() if v is not None}

    @classmethod
    def from_environment(cls) -> "Settings":
        frameworks, limit, delay, huge = (os.environ.get(PREFIX + f.upper()) for f in cls._fields)
        return cls(frameworks, limit, None if delay is None else float(delay), huge != "False")


def ask_for_report(style: str) -> dict[str, str]:
    """The environment that makes the next interpreter, but not its workers, report at exit."""
    return {PREFIX + "REPORT": style}


def ask_for_trace(path: Path) -> dict[str, str]:
    return {PREFIX + "TRACE": str(path), PREFIX + "TRACE_OWNER": "1"}


def start() -> None:
    """The package's `__init__` may not have run yet. With no options given, it is not needed."""
    settings = Settings.from_environment()
    is_debug = os.environ.get("ALLOCATOR_DEBUG") == "1"
    is_watched = is_debug or any(PREFIX + name in os.environ for name in ("TRACE", "REPORT"))
    if is_watched or settings != Settings():
        _finish_importing()
    settings.install()
    if is_debug:
        _check_forked_workers(allocator.default_arena())
    if path := os.environ.get(PREFIX + "TRACE"):
        from allocator.tracing._native import Recording

        is_parent = os.environ.pop(PREFIX + "TRACE_OWNER", None)
        recording = Recording(allocator.default_arena(), path, "parent" if is_parent else "worker")
        atexit.register(_end_trace, recording.stop)
    if style := os.environ.pop(PREFIX + "REPORT", None):
        # All that the report needs is imported now, before the program's modules can hide it.
        import json

        describe = functools.partial(_as_json, json.dumps) if style == "json" else _as_text
        atexit.register(_report, describe, allocator.default_arena(), os.getpid())


def give_way_to_the_program(imported: set[str]) -> None:
    """A program's own `token.py` hides the standard one, unless that has been imported already."""
    script = Path(sys.argv[0])
    with contextlib.suppress(OSError):
        folder = script if script.is_dir() else script.resolve().parent  # "-m" and "-c" give "."
        is_our_checkout = (folder / "allocator" / "_startup.py").exists()
        if is_our_checkout and not sys.flags.safe_path:
            _finish_importing()
        for name in () if sys.flags.safe_path else imported:
            place = folder.joinpath(*name.split("."))
            is_hidden = place.with_suffix(".py").exists() or (place / "__init__.py").exists()
            if not is_hidden or (is_our_checkout and name.partition(".")[0] == "allocator"):
                continue
            if name == "allocator" and _is_imported():
                # CuPy's hook needs it later, when the package's name leads elsewhere.
                importlib.import_module("allocator.hooks._native_gpu")
            del sys.modules[name]
    if not _is_imported():
        # The program's own `import allocator` is then an ordinary one, and the hooks follow it.
        sys.modules.pop("allocator", None)
        vars(allocator)["__getattr__"] = lambda name: getattr(__import__("allocator"), name)


def _is_imported() -> bool:
    return "__all__" in vars(allocator)


def _finish_importing() -> None:
    spec = allocator.__spec__
    if not _is_imported() and spec is not None and spec.loader is not None:
        spec.loader.exec_module(allocator)


def _check_forked_workers(arena: "allocator.Arena") -> None:
    """They end with `os._exit`, which skips the check that the core makes at exit."""
    from multiprocessing import util

    util.register_after_fork(_check, lambda _: util.Finalize(None, _check, [arena], exitpriority=0))


def _check(arena: "allocator.Arena") -> None:
    with contextlib.suppress(allocator.MisuseError):  # printed already
        arena.check()


def _end_trace(stop: Callable[[], None]) -> None:
    try:
        stop()
    except OSError as error:
        print(f"allocator: {error.filename}: {error.strerror}", file=sys.__stderr__)


def _report(
    describe: Callable[["allocator.Stats"], str], arena: "allocator.Arena", process: int
) -> None:
    if os.getpid() == process:
        _check(arena)  # so that faults are counted
        print(describe(arena.stats()), file=sys.__stderr__)


def _as_json(encode: Callable[[object], str], stats: "allocator.Stats") -> str:
    states = {name: hook.state for name, hook in hooks.status().items()}
    return encode({"stats": stats.as_dict(), "hooks": states})


def _as_text(stats: "allocator.Stats") -> str:
    lines = [
        f"peak live {format_size(stats.peak_live_bytes)}, "
        f"peak reserved {format_size(stats.peak_reserved_bytes)}, "
        f"{stats.allocations:,} allocations, {stats.failures:,} failures"
        + (f", {stats.faults:,} faults" if stats.faults else "")
    ]
    for name, hook in hooks.status().items():
        usage = stats.frameworks[name.partition(".")[0]]
        used = f"{format_size(usage.allocated_bytes)} in {usage.allocations:,} allocations"
        used = "on the GPU" if name in ON_GPU else used
        words = {
            "hooked": used,
            "waiting": "imported past our hook" if hook.version else "not imported",
            "off": used if usage.allocations else "not hooked",
        }
        lines.append(f"  {name:12} {words.get(hook.state, f'left alone: {hook.reason}')}")
    return "allocator: " + "\n".join(lines)
