"""The stream tests bite: with any one wait or event taken out of the core, one of them fails."""

import re
import shutil
import sys

import pytest
from support import ROOT, run

#: A file, a pattern that occurs once in it, and what takes its place.
MUTATIONS = {
    "wait for an event": ("streams", r"backend_\.make_wait\(stream, mark\.event\);", ""),
    "wait with no event": ("streams", r"return synchronize\(\);", "return;"),
    "wait for the device": ("streams", r"backend_\.synchronize\(ALLOCATOR_STREAM_UNKNOWN\);", ""),
    "query an event": ("streams", r"backend_\.has_passed\(lane\.marks\.front\(\)\.event\)", "true"),
    "event of a stream": ("streams", r"add_mark\(lane, backend_\.record\(stream\)\);", ""),
    "event of the device": ("streams", r"backend_\.record_all\(\)", "backend_.record(nullptr)"),
    "tell streams apart": ("streams", r": real_id;", ": real_id * 0;"),
    "record_stream": ("ordered_blocks", r"add_use\(block, std::move\(lane\), kUntilFreed\);", ";"),
    "record a copy": ("ordered_blocks", r"add_use\(block, lane, streams_\.now\(\)\);", ""),
    "stream of a free": ("ordered_blocks", r"add_use\(block, lane, now\);", ";"),
    "note a free": ("ordered_blocks", r"last_free\.tick = now;", ""),
    "note a late free": ("ordered_blocks", r"if \(at_home\) last_free\.tick = .*;", ""),
    "follow copies": ("ordered_blocks", r"streams_\.wait_for\(use, stream\);", ";"),
    "follow the own stream": ("ordered_blocks", r"streams_\.wait_for\(so_far, stream\);", ""),
    "withhold for the own stream": (
        "ordered_blocks",
        r"streams_\.has_passed\(block->own\)",
        "true",
    ),
    "adopt only an idle pool": (
        "ordered_blocks",
        r"streams_\.has_passed\(pools_\[chosen\]\.last_free\)",
        "true",
    ),
    "wait before moving pages": (
        "ordered_blocks",
        r"settle\(\);(?=\s+request\.is_device_idle)",
        "",
    ),
    "wait before a trim": ("ordered_blocks", r"settle\(\);(?=\s+return heap_)", ""),
    "wait before sharing a pool": ("ordered_blocks", r"settle\(\);(?=\s+chosen =)", ""),
    "wait for a download": ("transfer", r"arena\.order_after\(arrived->address, .*;", ""),
}


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mutant")
    for name in ("allocator", "include", "src"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "CMakeLists.txt", folder)
    run("cmake", "-S", folder, "-B", folder / "build")
    return folder


def status_of_stream_tests(tree):
    run("cmake", "--build", tree / "build", "--parallel", 2)
    shutil.copy(tree / "build/liballocator.so", tree / "allocator/lib")
    files = (ROOT / f"tests/gpu/test_{name}.py" for name in ("streams", "copy", "gpu_hooks"))
    command = sys.executable, "-m", "pytest", "-x", "-k", "lazy", "--timeout=30", *files
    return run(*command, cwd=tree, status=None).returncode


@pytest.mark.full
def test_they_pass_with_nothing_taken_out(tree):
    assert status_of_stream_tests(tree) == 0


@pytest.mark.full
@pytest.mark.parametrize("name", MUTATIONS)
def test_one_fails_without(tree, name):
    file, pattern, replacement = MUTATIONS[name]
    path = tree / f"src/arena/{file}.cpp"
    original = path.read_text()
    mutated, count = re.subn(pattern, replacement, original)
    assert count == 1
    path.write_text(mutated)
    try:
        assert status_of_stream_tests(tree) == 1
    finally:
        path.write_text(original)
