"""Writes the page of `report`: which call sites hold the peak, and what a plan would save."""

import warnings
from collections import Counter
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np

from allocator._files import AnyPath, replacing, writable
from allocator._sizes import format_size
from allocator.planning import Lifetimes, Plan, _drawing, solve
from allocator.planning._held import Held, held_periods
from allocator.tracing._replay import replay

_MOST_SITES = 15

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2430; max-width: 1000px;
       margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.5em; overflow-wrap: anywhere; } h2 { font-size: 1.15em; margin-top: 2em; }
svg { width: 100%; height: auto; }
dl { display: flex; flex-wrap: wrap; gap: 1em 3em; }
dt, th { color: #5b6575; font-weight: normal; } dd { margin: 0; font-size: 1.5em; }
table { border-collapse: collapse; width: 100%; }
th, td { padding: .3em .6em; border-bottom: 1px solid #e2e6ec; text-align: right;
         white-space: nowrap; }
th:nth-child(-n+2), td:nth-child(-n+2) { text-align: left; }
td:first-child { font: 13px ui-monospace, monospace; white-space: normal; overflow-wrap: anywhere; }
meter { width: 6em; margin-left: .6em; }
"""


def write_page(lifetimes: Lifetimes, path: AnyPath, title: str) -> dict[str, Any]:
    writable(path)
    plan, held = solve(lifetimes), held_periods(lifetimes)
    figures = _measure(held, plan)
    tiles = {
        "Live at the peak": format_size(figures["peak_live_bytes"]),
        "Reserved by the arena": _size_or_dash(figures["arena_bytes"]),
        "Planned": format_size(plan.size),
        "Buffers": f"{len(lifetimes):,}",
    }
    layout = _drawing.draw_plan(lifetimes, held, plan.offsets, plan.lower_bound, plan.capacity)
    page = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{escape(title)}</title><style>{_STYLE}</style>
<h1>{escape(title)}</h1>
<dl>{"".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in tiles.items())}</dl>
<h2>Live bytes over time</h2>
{_drawing.inline_svg(_drawing.draw_load(lifetimes, held))}
<h2>Who holds the peak, at time {figures["peak_time"]:,}</h2>
{_table(figures["sites"], figures["peak_live_bytes"])}
<h2>What a plan would save</h2>
<p>{_saving(plan, figures["arena_bytes"])}</p>
{_drawing.inline_svg(layout)}
</html>
"""
    with replacing(path) as file:
        file.write(page.encode(errors="replace"))
    return figures


def _measure(held: Held, plan: Plan) -> dict[str, Any]:
    lifetimes = plan.lifetimes
    times, load = held.load()
    peak_time = int(times[load.argmax()]) if len(times) else 0
    at_peak = held.rows[(held.lower <= peak_time) & (peak_time < held.upper)].tolist()

    frameworks: Sequence[str] = lifetimes.columns.get("framework") or [""] * len(lifetimes)
    sites = lifetimes.columns.get("site") or lifetimes.ids
    sizes: Counter[tuple[str, str]] = Counter()
    for row in at_peak:
        sizes[sites[row], frameworks[row]] += int(lifetimes.size[row])
    counts = Counter((sites[row], frameworks[row]) for row in at_peak)
    return {
        "peak_live_bytes": int(np.max(load, initial=0)),
        "peak_time": peak_time,
        "arena_bytes": _reserved_by_arena(lifetimes),
        "planned_bytes": plan.size,
        "optimal": plan.optimal,
        "sites": [
            {"site": key[0], "framework": key[1], "bytes": size, "buffers": counts[key]}
            for key, size in sizes.most_common()
        ],
    }


def _reserved_by_arena(lifetimes: Lifetimes) -> int | None:
    """Returns None where this machine's arena cannot serve the sizes or alignments."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return replay(lifetimes).stats.peak_reserved_bytes
    except (MemoryError, ValueError):
        return None


def _size_or_dash(count: int | None) -> str:
    return "&ndash;" if count is None else format_size(count)


def _table(sites: list[dict[str, Any]], peak: int) -> str:
    shown, rest = sites[:_MOST_SITES], sites[_MOST_SITES:]
    if rest:
        totals = {name: sum(site[name] for site in rest) for name in ("bytes", "buffers")}
        shown.append({"site": f"{len(rest):,} more", "framework": "", **totals})
    rows = "".join(
        f"<tr><td>{escape(site['site'] or '(a thread outside Python)')}"
        f"<td>{escape(site['framework'])}<td>{site['buffers']:,}<td>{format_size(site['bytes'])}"
        f"<td>{site['bytes'] / max(peak, 1):.1%}<meter value={site['bytes'] / max(peak, 1):.4f}>"
        "</meter>\n"
        for site in shown
    )
    return f"<table><tr><th>Site<th>Framework<th>Buffers<th>Bytes<th>Share\n{rows}</table>"


def _saving(plan: Plan, reserved: int | None) -> str:
    text = f"Planned ahead, these buffers fit in one slab of {format_size(plan.size)}, "
    text += (
        "which is optimal."
        if plan.optimal
        else f"and need at least {format_size(plan.lower_bound)}."
    )
    if reserved is None:
        return f"{text} The arena could not replay them on this machine."
    saved = reserved - plan.size
    if saved <= 0:
        return f"{text} That saves nothing over the arena."
    saving = f"{format_size(saved)}, or {saved / reserved:.1%},"
    return f"{text} That is {saving} less than the arena reserves."
