"""The CMake builds of the core and its test programs: one plain, and one for each sanitizer."""

import fcntl
import functools
import platform

from support import ROOT, run

#: ALLOCATOR_SANITIZE and the compiler's flags. Sanitized code takes longer to optimise than to run.
FLAVOURS = {
    "plain": ("", "-O2 -D_GLIBCXX_ASSERTIONS"),
    "address": ("address,undefined", "-Og -g1"),
    "thread": ("thread", "-Og -g1"),
}

SANITIZER_OPTIONS = {
    "UBSAN_OPTIONS": "print_stacktrace=1",
    # A forked child starts the arena's idle thread anew.
    "TSAN_OPTIONS": "halt_on_error=1 die_after_fork=0 atexit_sleep_ms=0",
}


@functools.cache
def build(flavour, target):
    """Returns the flavour's folder. All of pytest's workers share it."""
    folder = ROOT / "build" / "native" / flavour
    folder.mkdir(parents=True, exist_ok=True)
    sanitizers, flags = FLAVOURS[flavour]
    options = "ALLOCATOR_BUILD_TESTS=ON", f"ALLOCATOR_SANITIZE={sanitizers}"
    options += "CMAKE_BUILD_TYPE=None", f"CMAKE_CXX_FLAGS={flags}"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run("cmake", "-S", ROOT, "-B", folder, *(f"-D{option}" for option in options))
        run("cmake", "--build", folder, "--target", target, "--parallel", 2)
    return folder


@functools.cache
def launcher(flavour):
    """The sanitizers of GCC before 14 cannot start where addresses are randomised by 32 bits."""
    fixed = "setarch", platform.machine(), "-R"
    # A container may forbid it.
    return fixed if flavour != "plain" and run(*fixed, "true", status=None).returncode == 0 else ()


def run_program(flavour, target, *arguments, **options):
    program = build(flavour, target) / "bin" / target
    return run(*launcher(flavour), program, *arguments, env=SANITIZER_OPTIONS, **options)
