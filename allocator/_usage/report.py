"""Adds up the records of a run's processes, and words them as text or JSON."""

import collections
import contextlib
import json
import os
from pathlib import Path

from allocator._sizes import format_size
from allocator._usage import records
from allocator._usage.records import Process
from allocator.hooks._frameworks import ON_GPU

_LISTED_WORKERS = 8


def publish(folder: str, main_name: str, style: str, file: int = 2) -> None:
    try:
        processes = records.collect(Path(folder))
        main = processes.pop(main_name)
    except (OSError, KeyError):
        text = f"allocator: there is no report, because the figures in {folder} cannot be read"
    else:
        workers = sorted(processes.values(), key=lambda worker: -worker.peak_rss_bytes)
        text = (_as_json if style == "json" else _as_text)(main, workers)
    with contextlib.suppress(OSError), open(file, "wb", closefd=False) as output:
        output.write(os.fsencode(text + "\n"))


def _add_up(processes: list[Process]) -> Process:
    stats: collections.Counter[str] = collections.Counter()
    for process in processes:
        stats.update(process.stats)
    stats.pop("limit_bytes", None)
    return Process(
        pid=0,
        stats=dict(stats),
        hooks={},
        peak_rss_bytes=sum(process.peak_rss_bytes for process in processes),
        peak_rss_in_arena_bytes=sum(process.peak_rss_in_arena_bytes for process in processes),
    )


def _share(process: Process) -> float:
    return process.peak_rss_in_arena_bytes / max(process.peak_rss_bytes, 1)


def _as_json(main: Process, workers: list[Process]) -> str:
    def figures(process: Process) -> dict[str, object]:
        return {
            "stats": process.stats,
            "peak_rss_bytes": process.peak_rss_bytes,
            "arena_share_of_peak_rss": round(_share(process), 4),
        }

    def describe(process: Process) -> dict[str, object]:
        states = {name: hook.state for name, hook in process.hooks.items()}
        return figures(process) | {"hooks": states, "pid": process.pid}

    total = figures(_add_up([main, *workers])) | {"processes": 1 + len(workers)}
    return json.dumps(describe(main) | {"workers": [*map(describe, workers)], "total": total})


def _as_text(main: Process, workers: list[Process]) -> str:
    processes = [main, *workers]
    total = _add_up(processes)
    lines = [_peaks(main)]
    if workers:
        lines = [f"sums over {len(processes)} processes: {_peaks(total)}"]
        lines += [f"  {'main':14} {_peaks(main)}"]
        lines += [f"  worker {w.pid:<7} {_peaks(w)}" for w in workers[:_LISTED_WORKERS]]
        if unlisted := workers[_LISTED_WORKERS:]:
            lines += [f"  and {len(unlisted):,} smaller"]
    counts = ["allocations", "failures", *(["faults"] if total.stats["faults"] else [])]
    lines += [
        "totals over the whole run, freed or not: "
        + ", ".join(f"{total.stats[name]:,} {name}" for name in counts)
    ]
    for name in dict.fromkeys(name for process in processes for name in process.hooks):
        lines += [f"  {name:12} {_use_by(name, processes, total.stats)}"]
    return "allocator: " + "\n".join(lines)


def _peaks(process: Process) -> str:
    return (
        f"peak live {format_size(process.stats['peak_live_bytes'])}, "
        f"peak reserved {format_size(process.stats['peak_reserved_bytes'])}, "
        f"peak RSS {format_size(process.peak_rss_bytes)} ({_share(process):.0%} in the arena)"
    )


def _use_by(name: str, processes: list[Process], totals: dict[str, int]) -> str:
    hooks = [process.hooks[name] for process in processes if name in process.hooks]
    states = {hook.state for hook in hooks}
    count, size = (totals.get(f"{name}_{key}", 0) for key in ("allocations", "allocated_bytes"))
    if name in ON_GPU and "hooked" in states:
        return "on the GPU"
    if count or "hooked" in states:
        return f"{format_size(size)} in {count:,} allocations"
    if reasons := [hook.reason for hook in hooks if hook.reason]:
        return f"left alone: {reasons[0]}"
    if "waiting" in states:
        return "imported past our hook" if any(hook.version for hook in hooks) else "not imported"
    return "not hooked"
