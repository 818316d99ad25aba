"""What `allocator run` tells the interpreter that it starts, and what that then does."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from allocator import hooks
from allocator._arena import default_arena
from allocator._sizes import format_size
from allocator.hooks._frameworks import ON_GPU

PREFIX = "ALLOCATOR_RUN_"


class Settings(NamedTuple):
    frameworks: str | None
    limit: str | None
    idle_delay: float | None
    huge_pages: bool

    def install(self) -> None:
        names = None if self.frameworks is None else self.frameworks.replace(",", " ").split()
        hooks.install(
            names, limit=self.limit, idle_delay=self.idle_delay, huge_pages=self.huge_pages
        )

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
    Settings.from_environment().install()
    if path := os.environ.get(PREFIX + "TRACE"):
        from allocator.tracing._native import Recording

        is_owner = os.environ.pop(PREFIX + "TRACE_OWNER", None)
        atexit.register(
            _end_trace, Recording(default_arena(), path, "parent" if is_owner else "worker").stop
        )
    if style := os.environ.pop(PREFIX + "REPORT", None):
        atexit.register(_report, style, os.getpid())


def give_way_to_the_program(imported: set[str]) -> None:
    """A program's own `token.py` hides the standard one, unless that has been imported already."""
    script = Path(sys.argv[0])
    if sys.flags.safe_path:
        return
    folder = script if script.is_dir() else script.resolve().parent  # "-m" and "-c" give "."
    with contextlib.suppress(OSError):
        for name in imported - {"allocator"}:
            if (folder / f"{name}.py").exists() or (folder / name / "__init__.py").exists():
                del sys.modules[name]


def _end_trace(stop: Callable[[], None]) -> None:
    try:
        stop()
    except OSError as error:
        print(f"allocator: {error.filename}: {error.strerror}", file=sys.__stderr__)


def _report(style: str, process: int) -> None:
    if os.getpid() != process:
        return
    stats, status = default_arena().stats(), hooks.status()
    if style == "json":
        import json

        states = {name: hook.state for name, hook in status.items()}
        print(json.dumps({"stats": stats.as_dict(), "hooks": states}), file=sys.__stderr__)
        return
    lines = [
        f"peak live {format_size(stats.peak_live_bytes)}, "
        f"peak reserved {format_size(stats.peak_reserved_bytes)}, "
        f"{stats.allocations:,} allocations, {stats.failures:,} failures"
    ]
    for name, hook in status.items():
        usage = stats.frameworks[name.partition(".")[0]]
        used = f"{format_size(usage.allocated_bytes)} in {usage.allocations:,} allocations"
        used = "on the GPU" if name in ON_GPU else used
        words = {
            "hooked": used,
            "waiting": "imported past our hook" if hook.version else "not imported",
            "off": used if usage.allocations else "not hooked",
        }
        lines.append(f"  {name:12} {words.get(hook.state, f'left alone: {hook.reason}')}")
    print("allocator:", "\n".join(lines), file=sys.__stderr__)
