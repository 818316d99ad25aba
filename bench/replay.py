"""Replays allocation traces, and holds the peak reserved against 1.04x the live peak + 8 MiB."""

import argparse
import csv
from pathlib import Path

from allocator import Arena, Stats

MiB = 1 << 20


def replay(path: Path) -> Stats:
    """A trace has the columns `id,lower,upper,size`, and a block lives over [lower, upper)."""
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    events = [(int(row["upper"]), False, i) for i, row in enumerate(rows)]
    events += [(int(row["lower"]), True, i) for i, row in enumerate(rows)]
    arena, live = Arena(), {}
    for _, is_birth, i in sorted(events):
        if is_birth:
            live[i] = arena.allocate(int(rows[i]["size"]))
        else:
            live.pop(i).close()
    return arena.stats()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched for .csv files at any depth")
    print("| Trace | Live peak, MiB | Peak reserved, MiB | Ratio | Under the bound by, MiB |")
    print("|---|--:|--:|--:|--:|")
    for path in sorted(parser.parse_args().folder.rglob("*.csv")):
        stats = replay(path)
        live, reserved = stats.peak_live_bytes / MiB, stats.peak_reserved_bytes / MiB
        cells = f"{live:.1f} | {reserved:.1f} | {reserved / live:.3f}"
        print(f"| {path.stem} | {cells} | {1.04 * live + 8 - reserved:.1f} |")


if __name__ == "__main__":
    main()
