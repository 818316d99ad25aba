"""Finds the other allocators, and builds the native parts of the benchmarks."""

import argparse
import ctypes
import functools
import importlib
import os
import subprocess
import sys
from pathlib import Path

BENCH = Path(__file__).resolve().parent
CHECKOUT = BENCH.parent
BUILD = CHECKOUT / "build" / "bench"
CORE = "allocator/lib/liballocator.so"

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
    "baseline": [],
}


def add_option(add_argument) -> None:
    add_argument("--peers", type=Path, help="a folder with the peers' libraries")


def add_baseline_option(add_argument) -> None:
    add_argument(
        "--baseline",
        type=built_checkout,
        metavar="FOLDER",
        help="another built checkout of this project, which joins as a contender",
    )


def built_checkout(folder: str) -> Path:
    checkout = Path(folder).resolve()
    if not (checkout / CORE).exists():
        raise argparse.ArgumentTypeError(f"{folder} is not a built checkout: it has no {CORE}")
    return checkout


def importing_from(checkout: Path) -> dict[str, str]:
    """The variable that makes Python prefer this checkout's package to the installed one."""
    folders = [str(checkout), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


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


def build(source: str, *flags: str, suffix: str = "") -> Path:
    BUILD.mkdir(parents=True, exist_ok=True)
    target = BUILD / (Path(source).stem + suffix)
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
    """The library that serves this process. A failed preload or hook would otherwise go unseen."""
    if "allocator.hooks" in sys.modules:
        ours = importlib.import_module("allocator")
        if any(hook.state not in ("hooked", "waiting") for hook in ours.hooks.status().values()):
            return "a partly hooked arena"
        # A program without NumPy may ask nothing of the arena.
        if "numpy" in sys.modules and not ours.default_arena().stats().allocations:
            return "an unused arena"
        return str(Path(ours.get_library_dir(), "liballocator.so"))
    process = ctypes.CDLL(None)
    info = (ctypes.c_char_p * 4)()
    process.dladdr(process.malloc, info)
    return info[0].decode()


def require_active(name: str, library: str, checkout: Path = CHECKOUT) -> None:
    """Ends the benchmark unless `library` is the contender's. Ours must come from `checkout`."""
    if name in OUR_OPTIONS:
        is_active = Path(library).resolve() == (checkout / CORE).resolve()
    else:
        is_active = ("libc.so" if name == "glibc" else name) in Path(library).name
    if not is_active:
        sys.exit(f"{name} was not active: {library} was")
