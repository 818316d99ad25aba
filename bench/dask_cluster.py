"""A Dask cluster on loopback: plain, with Dask's advice on unmanaged memory, and on the arena.

The scheduler and the workers are started by their commands, as on many machines. Each contender
gets a fresh cluster and the same job. Unmanaged memory is what a worker holds beyond the results
that Dask knows of. All sizes are sums over the workers.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import peers
from distributed import Client, wait

MiB = 1 << 20
WORKERS, THREADS = 2, 2
TRIM = "MALLOC_TRIM_THRESHOLD_"
DASK = str(Path(sysconfig.get_path("scripts"), "dask"))
ON_LOOPBACK = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"


class Contender(NamedTuple):
    launcher: tuple[str, ...] = ()
    #: The nanny sets MALLOC_TRIM_THRESHOLD_ for its worker, unless it is configured not to.
    trims: bool = True


CONTENDERS = {
    "plain": Contender(trims=False),
    TRIM: Contender(),
    "allocator": Contender((sys.executable, "-m", "allocator", "run")),
}


class Worker(NamedTuple):
    peak_rss: int
    unmanaged: int
    trims: bool
    #: The bytes that the arena has served, or None if the worker has no arena.
    served: int | None


def inspect_worker(dask_worker) -> tuple:
    status = Path("/proc/self/status").read_text()
    peak, rss = (
        int(re.findall(rf"Vm{name}:\s*(\d+)", status)[0]) * 1024 for name in ("HWM", "RSS")
    )
    served = None
    if "allocator.hooks" in sys.modules:
        import allocator

        usages = allocator.default_arena().stats().frameworks.values()
        served = sum(usage.allocated_bytes for usage in usages)
    return peak, rss - dask_worker.state.nbytes, TRIM in os.environ, served


def inspect(client: Client) -> list[Worker]:
    return [Worker(*fields) for fields in client.run(inspect_worker).values()]


def make_orders(seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(50_000, 500_000))
    orders = pd.DataFrame({name: rng.integers(50_000, size=rows) for name in ("user", "cents")})
    items = pd.array([f"item {k}" for k in range(997)], dtype="str")
    return orders.assign(item=items.take(rng.integers(len(items), size=rows)))


def run_job(client: Client, scale: int) -> tuple[list, list]:
    """Holds many chunks of mixed sizes, and then drops all but small summaries of them.

    Returns the results, and the summaries that stay on the workers.
    """
    heights = tuple(np.random.default_rng(0).integers(10, 400, 50 * scale).tolist())
    samples = (
        da.random.default_rng(0).random((sum(heights), 1000), chunks=(heights, 1000)).persist()
    )
    scores = ((samples - samples.mean(0)) ** 2).sum(1).persist()
    orders = dd.from_map(make_orders, range(2 * scale)).persist()
    orders = orders.assign(item=orders["item"].str.upper()).shuffle("user")
    spent = orders.groupby("item")["cents"].sum().persist()
    wait([scores, spent])
    return [scores.compute().tobytes(), spent.compute().to_dict()], [scores, spent]


@contextlib.contextmanager
def running(command: list[str], environment: dict[str, str], log: Path) -> Iterator[None]:
    with log.open("ab") as output:
        process = subprocess.Popen(
            command, env=environment, cwd=peers.CHECKOUT, stdout=output, stderr=output
        )
    try:
        yield
    except Exception:
        print(log.read_text()[-4000:], file=sys.stderr)
        raise
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def cluster(contender: Contender) -> Iterator[Client]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        nanny = {} if contender.trims else {"pre-spawn-environ": {TRIM: None}}
        settings = {"temporary-directory": str(folder), "distributed": {"nanny": nanny}}
        (folder / "dask.yaml").write_text(json.dumps(settings))
        environment = {name: value for name, value in os.environ.items() if name != TRIM}
        environment["DASK_CONFIG"] = str(folder / "dask.yaml")
        address = folder / "scheduler.json"
        common = *ON_LOOPBACK, "--scheduler-file", str(address)

        scheduler = [DASK, "scheduler", *common, "--port", "0"]
        stack.enter_context(running(scheduler, environment, folder / "scheduler.log"))
        # Without a limit, Dask neither spills nor pauses, on any machine.
        size = f"--nworkers={WORKERS}", f"--nthreads={THREADS}", "--memory-limit=0"
        launch = [*contender.launcher, "dask"] if contender.launcher else [DASK]
        workers = [*launch, "worker", *common, *size]
        stack.enter_context(running(workers, environment, folder / "workers.log"))
        deadline = time.monotonic() + 60
        while not address.exists():
            if time.monotonic() > deadline:
                raise TimeoutError("the scheduler did not start")
            time.sleep(0.1)
        client = stack.enter_context(Client(scheduler_file=str(address)))
        client.wait_for_workers(WORKERS, timeout=60)
        yield client


def measure(name: str, scale: int, idle_seconds: float) -> tuple[list, list[str]]:
    """Returns the job's results, and the cells of the contender's row."""
    contender = CONTENDERS[name]
    with cluster(contender) as client:
        run_job(client, 1)  # The workers import their libraries here.
        start = time.perf_counter()
        results, summaries = run_job(client, scale)
        seconds = time.perf_counter() - start
        # Workers drop the chunks a moment after the client has released them.
        kept = sum(summary.npartitions for summary in summaries)
        deadline = time.monotonic() + 60
        while sum(client.run(lambda dask_worker: len(dask_worker.data)).values()) > 2 * kept:
            if time.monotonic() > deadline:
                raise TimeoutError("the workers did not drop the job's chunks")
            time.sleep(0.05)
        at_once = inspect(client)
        time.sleep(idle_seconds)
        later = inspect(client)

    for worker in later:
        if worker.trims != contender.trims or bool(worker.served) != bool(contender.launcher):
            sys.exit(f"{name} was not active in a worker: {worker}")
    sizes = (
        sum(worker.peak_rss for worker in later),
        sum(worker.unmanaged for worker in at_once),
        sum(worker.unmanaged for worker in later),
        sum(worker.served or 0 for worker in later),
    )
    return results, [f"{seconds:.1f} s", *(f"{size / MiB:,.0f} MiB" for size in sizes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=int, default=6, help="each unit is about 100 MiB of data")
    parser.add_argument("--idle", type=float, default=8, metavar="SECONDS")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    options = parser.parse_args()
    if options.scale < 1 or not options.idle >= 0:
        parser.error("--scale must be 1 or more, and --idle 0 or more")

    columns = "Time", "Peak RSS", "Unmanaged, at once", f"After {options.idle:g} s", "Arena served"
    print(f"| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    expected = None
    for name in options.contenders:
        results, cells = measure(name, options.scale, options.idle)
        if results != (expected := expected or results):
            sys.exit(f"{name} changed the results")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
