"""The least limit with which each trace completes on a GPU arena, and its calls to the driver."""

import argparse
import contextlib
from pathlib import Path

from allocator import Arena, planning, testing, tracing
from allocator.planning._held import events_in_order

MiB = 1 << 20
MEMORY_CALLS = "Mem", "Malloc", "Free"


def least_limit(lifetimes: planning.Lifetimes, live: int, device: str) -> int:
    """By bisection, in steps of 2 MiB."""
    low, high = live // (2 * MiB), live // MiB + 16
    while low + 1 < high:
        middle = (low + high) // 2
        fits = tracing.replay(lifetimes, middle * 2 * MiB, device).fits
        low, high = (low, middle) if fits else (middle, high)
    return high * 2 * MiB


def memory_calls_by_pass(lifetimes: planning.Lifetimes, gpu: testing.SimulatedGpu) -> list[int]:
    events = list(events_in_order(lifetimes.lower, lifetimes.upper))
    arena, sizes, counts = Arena(gpu.vendor), lifetimes.size.tolist(), []
    for _ in range(3):
        before, live = gpu.calls, {}
        for is_birth, row in events:
            live[row] = arena.allocate(sizes[row]) if is_birth else None
        calls = (gpu.calls - before).items()
        counts.append(sum(n for name, n in calls if any(word in name for word in MEMORY_CALLS)))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched for .csv files at any depth")
    parser.add_argument("--vendor", choices=["cuda", "rocm"], default="cuda")
    parser.add_argument(
        "--real", action="store_true", help="on hardware, where calls are not counted"
    )
    options = parser.parse_args()
    print("| Trace | Live peak, MiB | Least limit, MiB | Ratio | Memory calls in passes 1, 2, 3 |")
    print("|---|--:|--:|--:|--:|")
    for path in sorted(options.folder.rglob("*.csv")):
        lifetimes = planning.read_csv(path)
        live = planning.solve(lifetimes, time_limit=0).max_load
        with (
            contextlib.nullcontext()
            if options.real
            else testing.simulate(options.vendor, memory="80GiB") as gpu
        ):
            limit = least_limit(lifetimes, live, options.vendor)
            calls = ", ".join(f"{n:,}" for n in memory_calls_by_pass(lifetimes, gpu)) if gpu else ""
        cells = f"{live / MiB:,.1f} | {limit // MiB:,} | {limit / live:.3f}"
        print(f"| {path.stem} | {cells} | {calls} |", flush=True)


if __name__ == "__main__":
    main()
