"""Replays allocation traces, and holds the peak reserved against 1.04x the live peak + 8 MiB."""

import argparse
from pathlib import Path

from allocator import planning, tracing

MiB = 1 << 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched for .csv files at any depth")
    print("| Trace | Live peak, MiB | Peak reserved, MiB | Ratio | Under the bound by, MiB |")
    print("|---|--:|--:|--:|--:|")
    for path in sorted(parser.parse_args().folder.rglob("*.csv")):
        stats = tracing.replay(planning.read_csv(path)).stats
        live, reserved = stats.peak_live_bytes / MiB, stats.peak_reserved_bytes / MiB
        cells = f"{live:.1f} | {reserved:.1f} | {reserved / live:.3f}"
        print(f"| {path.stem} | {cells} | {1.04 * live + 8 - reserved:.1f} |")


if __name__ == "__main__":
    main()
