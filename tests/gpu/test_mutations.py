"""The stream tests bite: with any one wait or event taken out of the core, one of them fails."""

import re
import shutil
import sys

import pytest
from support import ROOT, run

TIMELINES, BLOCKS = "stream/timelines", "stream/stream_allocator"

#: A file, a pattern that occurs once in it, and what takes its place.
MUTATIONS = {
    "wait for an event": (TIMELINES, r"backend_\.make_wait\(stream, event\..*;", ""),
    "wait with no event": (TIMELINES, r"return synchronize\(\);", "return;"),
    "wait for the device": (TIMELINES, r"backend_\.synchronize\(ALLOCATOR_STREAM_ALL\);", ""),
    "query an event": (TIMELINES, r"backend_\.has_passed\(.*get\(\)\)", "true"),
    "event of a stream": (TIMELINES, r"add_event\(timeline, backend_\.record\(stream\)\);", ""),
    "event of the device": (TIMELINES, r"backend_\.record_all\(\)", "backend_.record(nullptr)"),
    "tell streams apart": (TIMELINES, r": real_id;", ": real_id * 0;"),
    "record_stream": (BLOCKS, r"add_use\(block, std::move\(timeline\), kUntilFreed\);", ";"),
    "record a copy": (BLOCKS, r"add_use\(block, timeline, timelines_\.now\(\)\);", ""),
    "stream of a free": (BLOCKS, r"add_use\(block, timeline, now\);", ";"),
    "note a free": (BLOCKS, r"give_back\(block\.range, now\)", "give_back(block.range, 0)"),
    "note a late free": (BLOCKS, r"in_order \? block->own\.tick : 0", "0"),
    "follow copies": (BLOCKS, r"uses\.push_back\(use\);", ";"),
    "follow the own stream": (BLOCKS, r"uses\.push_back\(\{block\.own\.timeline, .*;", ""),
    "withhold for the own stream": (BLOCKS, r"timelines_\.has_passed\(block->own\)", "true"),
    "withhold during a wait": (BLOCKS, r" && draining_threads_ == 0;", ";"),
    "adopt only an idle pool": (BLOCKS, r"timelines_\.has_passed\(pool\.pending\(\)\)", "true"),
    "wait before moving pages": (BLOCKS, r"drain_device\(\);(?=\s+request\.is_device_idle)", ""),
    "wait before a trim": (BLOCKS, r"drain_device\(\);(?=\s+return release_)", ""),
    "wait before sharing a pool": (BLOCKS, r"drain_device\(\);(?=\s+chosen =)", ""),
    "wait before bounding growth": (BLOCKS, r"drain_device\(\);(?=\s+release_drained)", ""),
    "wait for a download": ("transfer", r"arena\.order_after\(last->address, .*;", ""),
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
    files = (
        ROOT / f"tests/gpu/test_{name}.py" for name in ("streams", "copy", "gpu_hooks", "waits")
    )
    patience = "--timeout=20", "--timeout-method=thread"  # a mutant may spin in native code
    command = sys.executable, "-m", "pytest", "-x", "-k", "lazy or waits", *patience, *files
    return run(*command, cwd=tree, env={"PYTHONPATH": str(tree)}, status=None).returncode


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
