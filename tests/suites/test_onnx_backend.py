"""ONNX's backend cases through ONNX Runtime, under `allocator run` and without it."""

import collections
import json
import sys

import pytest
from support import TESTS, cli, run

PROGRAM = TESTS / "suites" / "onnx_cases.py"


@pytest.mark.full
def test_every_case_gives_the_same_bits_as_it_does_without_us():
    plain = json.loads(run(sys.executable, PROGRAM).stdout)
    hooked = cli("run", "--json", PROGRAM)
    ours, stats = json.loads(hooked.stdout), json.loads(hooked.stderr.splitlines()[-1])["stats"]
    counts = collections.Counter(ending for ending, _ in ours.values())
    print(f"onnx: {dict(counts)}; {stats['onnxruntime_allocations']:,} blocks served")

    assert ours == plain
    assert counts["passed"] > 1000
    assert stats["onnxruntime_allocations"] > counts["passed"]
    assert (stats["onnxruntime_live_bytes"], stats["faults"]) == (0, 0)
