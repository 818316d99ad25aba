"""Resident memory of NumPy under each allocator: untouched arrays, and after a large free."""

import argparse
import os
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import peers

MiB, GiB = 1 << 20, 1 << 30
PATIENCE_SECONDS = 10


def rss_mib() -> float:
    return int(re.findall(r"Rss:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text())[0]) / 1024


def cost_of_untouched(make) -> str:
    before = rss_mib()
    _array = make(4 * GiB, "u1")
    return f"{rss_mib() - before:,.0f} MiB"


def return_after_free() -> str:
    before = rss_mib()
    arrays = [np.ones(size, "u1") for size in [64 * MiB, *[MiB] * 48, *[MiB // 64] * 1024] * 8]
    held = rss_mib() - before
    del arrays
    start = time.monotonic()
    while (waited := time.monotonic() - start) < PATIENCE_SECONDS:
        if rss_mib() - before <= held / 10:
            return f"{waited:.1f} s"
        time.sleep(0.05)
    return f"only {max(0, 1 - (rss_mib() - before) / held):.0%} in {PATIENCE_SECONDS} s"


COLUMNS = {
    "`np.empty` of 4 GiB": lambda: cost_of_untouched(np.empty),
    "`np.zeros` of 4 GiB": lambda: cost_of_untouched(np.zeros),
    "90% of a freed GiB is back after": return_after_free,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peers.add_option(parser.add_argument)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        name, column = options.measure
        print(COLUMNS[column]())
        peers.require_active(name, peers.active_allocator())
        return

    print(f"| | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
    for name in ("allocator", "glibc", *peers.LIBRARIES):
        environment = os.environ | peers.environment(name, options.peers)
        command = [*peers.python(name), __file__, "--measure", name]
        cells = [
            subprocess.check_output([*command, column], env=environment, text=True).strip()
            for column in COLUMNS
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
