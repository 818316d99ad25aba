"""A cached GPU allocation and free through PyTorch, with its own allocator and with ours.

It needs PyTorch's CUDA wheel, as in the environment of `make test-clients`. The two are live
processes that take short rounds in turn. On the simulator this compares the allocators' own work:
no figure is a GPU's.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import time

import allocator
from allocator import testing

ROUNDS, CALLS, LIVE = 60, 4000, 256
CONTENDERS = "PyTorch", "allocator"
CASES = [
    (way, size, side) for way in ("raw", "empty") for size in (4 << 10, 4 << 20) for side in (0, 1)
]


def serve(contender: str, real: bool) -> None:
    if not real:
        testing.simulate_until_exit("cuda", memory="80GiB")
    import torch

    if contender == "allocator":
        assert allocator.install("torch.cuda")["torch.cuda"].state == "hooked"
    device, streams = torch.device("cuda:0"), [torch.cuda.default_stream(), torch.cuda.Stream()]
    take, give = (
        torch._C._cuda_cudaCachingAllocator_raw_alloc,
        torch._C._cuda_cudaCachingAllocator_raw_delete,
    )
    for line in sys.stdin:
        way, size, side = CASES[int(line)]
        draw, handle = random.Random(0), streams[side].cuda_stream
        steps = [(draw.randrange(LIVE), draw.randint(size // 2, size)) for _ in range(CALLS)]
        with torch.cuda.stream(streams[side]):
            live = [take(size, handle) if way == "raw" else None for _ in range(LIVE)]
            start = time.perf_counter()
            if way == "raw":
                for slot, count in steps:
                    give(live[slot])
                    live[slot] = take(count, handle)
            else:
                for slot, count in steps:
                    live[slot] = torch.empty(count, dtype=torch.uint8, device=device)
            print((time.perf_counter() - start) / CALLS * 1e9, flush=True)
            for block in live if way == "raw" else ():
                give(block)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--real", action="store_true", help="on hardware")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    if options.serve:
        serve(options.serve, options.real)
        return

    environment = os.environ | ({} if options.real else testing.client_environment("cuda"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    command = [sys.executable, *sys.argv, "--serve"]
    children = [subprocess.Popen([*command, name], **pipes) for name in CONTENDERS]

    def run_round(child: subprocess.Popen, case: int) -> float:
        print(case, file=child.stdin, flush=True)
        return float(child.stdout.readline())

    print("| Call | Size | Stream | PyTorch, ns | Ours, ns | Speed-up |\n|---|--:|---|--:|--:|--:|")
    for case, (way, size, side) in enumerate(CASES):
        rounds = [[run_round(child, case) for child in children] for _ in range(ROUNDS)][5:]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(a / b for a, b in rounds)
        stream = "side" if side else "default"
        print(f"| {way} | {size:,} | {stream} | {theirs:,.0f} | {ours:,.0f} | {ratio:.2f} |")
    for child in children:
        child.communicate()


if __name__ == "__main__":
    main()
