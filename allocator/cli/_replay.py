"""Run a trace through the real arena, to see what it reserves and whether it fits in a limit."""

import argparse
import contextlib
import dataclasses
import json

from allocator import Device
from allocator._sizes import format_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="with the columns id,lower,upper,size")
    parser.add_argument("--limit", metavar="SIZE", help="the most for the arena, as 8GiB or 50%%")
    parser.add_argument("--device", help="where the arena is (default cpu, or cuda if simulated)")
    parser.add_argument("--simulate", action="store_true", help="on a simulated GPU of 1 TiB")
    parser.add_argument("--json", action="store_true", help="report as JSON")


def execute(arguments: argparse.Namespace) -> int:
    from allocator import planning, tracing

    lifetimes = planning.read_csv(arguments.file)
    device = Device(arguments.device or ("cuda" if arguments.simulate else "cpu"))
    with _simulation(device, arguments.limit) if arguments.simulate else contextlib.nullcontext():
        outcome = tracing.replay(lifetimes, arguments.limit, device)
    stats, refused = outcome.stats, None
    if (row := outcome.refused) is not None:
        refused = {
            "id": lifetimes.ids[row],
            "time": int(lifetimes.lower[row]),
            "site": lifetimes.columns["site"][row] if "site" in lifetimes.columns else None,
            "reason": outcome.reason,
        }
    if arguments.json:
        # No framework takes part in a replay.
        counters = dataclasses.replace(stats, frameworks={}).as_dict()
        print(json.dumps({"fits": outcome.fits, "refused": refused, **counters}, indent=2))
    elif refused:
        where = f", from {refused['site']}" if refused["site"] else ""
        print(
            f"It does not fit: buffer {refused['id']!r} was refused "
            f"at time {refused['time']}{where}"
        )
        print(outcome.reason)
    else:
        verdict = (
            "" if stats.limit_bytes is None else f"It fits in {format_size(stats.limit_bytes)}: "
        )
        print(
            f"{verdict}{len(lifetimes):,} buffers, peak live {format_size(stats.peak_live_bytes)}, "
            f"peak reserved {format_size(stats.peak_reserved_bytes)}"
        )
    return int(not outcome.fits)


def _simulation(device: Device, limit: str | None) -> contextlib.AbstractContextManager[object]:
    from allocator import testing

    if device == Device("cpu"):
        raise ValueError("--simulate is for a GPU: name one with --device, such as rocm:0")
    if "%" in (limit or ""):
        raise ValueError("a simulated GPU has no real size; give the limit in bytes")
    return testing.simulate(device.kind.removesuffix("_pinned"), device.index + 1, "1TiB")
