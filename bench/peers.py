"""Finds the other allocators, and builds the native parts of the benchmarks."""

import ctypes
import functools
import importlib
import subprocess
import sys
from pathlib import Path

BENCH = Path(__file__).resolve().parent
BUILD = BENCH.parent / "build" / "bench"

LIBRARIES = {
    "tcmalloc": "libtcmalloc_minimal.so.*",
    "jemalloc": "libjemalloc.so.*",
    "mimalloc": "libmimalloc.so.*",
}
TUNED_JEMALLOC = (
    "thp:always,metadata_thp:auto,oversize_threshold:0,dirty_decay_ms:-1,muzzy_decay_ms:-1"
)


OUR_OPTIONS = {
    "allocator": [],
    "allocator --no-huge-pages": ["--no-huge-pages"],
    "allocator --trace": ["--trace", str(BUILD / "trace.csv")],
}


def add_option(add_argument) -> None:
    add_argument("--peers", type=Path, help="a folder with the peers' libraries")


def python(name: str) -> list[str]:
    """The command that starts a contender's interpreter."""
    BUILD.mkdir(parents=True, exist_ok=True)
    runner = ["-m", "allocator", "run", *OUR_OPTIONS[name]] if name in OUR_OPTIONS else []
    return [sys.executable, *runner]


def find(name: str, folder: Path | None) -> Path:
    for place in (
        [folder] if folder else [*Path("/usr/lib").glob("*-linux-gnu"), Path("/usr/lib64")]
    ):
        if found := sorted(place.glob(LIBRARIES[name])):
            return found[0].resolve()
    raise FileNotFoundError(f"no {LIBRARIES[name]}: install it, or pass --peers FOLDER")


def build(source: str, *flags: str) -> Path:
    BUILD.mkdir(parents=True, exist_ok=True)
    target = BUILD / Path(source).stem
    language = ["-x", "c"] if source.endswith(".c") else ["-std=c++17"]
    command = ["g++", "-O2", "-Wall", "-Werror", *language, BENCH / source, "-x", "none", *flags]
    subprocess.run([*command, "-o", target], check=True)
    return target


@functools.cache
def environment(name: str, folder: Path | None) -> dict[str, str]:
    """The variables that make a peer the process's malloc."""
    if name not in LIBRARIES:
        return {}
    library = find(name, folder)
    if name == "mimalloc" and b" malloc\n" not in subprocess.check_output(["nm", "-D", library]):
        flags = "-shared", "-fPIC", "-fno-builtin", str(library), f"-Wl,-rpath,{library.parent}"
        library = build("mimalloc_shim.c", *flags)
    tuning = {"MALLOC_CONF": TUNED_JEMALLOC} if name == "jemalloc" else {}
    return {"LD_PRELOAD": str(library), **tuning}


def active_allocator() -> str:
    """What serves this process: a preload or a hook that failed would otherwise go unnoticed."""
    ours = "allocator.hooks" in sys.modules and importlib.import_module("allocator")
    if ours and ours.default_arena().stats().allocations:
        states = {hook.state for hook in ours.hooks.status().values()}
        return "allocator" if states <= {"hooked", "waiting"} else "partly hooked"
    process = ctypes.CDLL(None)
    info = (ctypes.c_char_p * 4)()
    process.dladdr(process.malloc, info)
    return Path(info[0].decode()).name.replace("libc.so", "glibc")


def require_active(name: str, active: str) -> None:
    if name.split()[0] not in active:
        sys.exit(f"{name} was not active: {active} was")
