"""serve_steps.py WORKLOAD THREADS: runs one step for each line of input, and prints its cost.

A workload is a file whose `build(threads)` returns `step(i)`, which returns a number.
"""

import json
import os
import re
import runpy
import sys
import time
from pathlib import Path

import peers


def main(workload: str, threads: int) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])  # Cores differ in speed.
    step = runpy.run_path(workload)["build"](threads)
    for line in sys.stdin:
        start = time.perf_counter()
        result = float(step(int(line)))
        seconds = time.perf_counter() - start
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        print(json.dumps([seconds, peak / 1024, result.hex()]), flush=True)
    # The question comes last, because it loads modules that would count in the peak.
    print(peers.active_allocator())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
