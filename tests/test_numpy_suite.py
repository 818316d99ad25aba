"""NumPy's own tests, under `allocator run`."""

import json
import sys
from xml.etree import ElementTree

import pytest
from support import run

#: These assert which allocator is installed.
EXCUSED = ("test_mem_policy",)


def passing(package, folder, *runner):
    report = folder / "report.xml"
    options = "-q", "-m", "not slow", "-p", "no:cacheprovider", f"--junitxml={report}"
    command = sys.executable, *runner, "-m", "pytest", *options, "--pyargs", package
    result = run(*command, cwd=folder, status=None)
    cases = ElementTree.parse(report).iter("testcase")
    report.unlink()
    return result, {
        f"{case.get('classname')}::{case.get('name')}" for case in cases if len(case) == 0
    }


@pytest.mark.full
@pytest.mark.parametrize("package", ["numpy._core", "numpy.lib"])
def test_numpy_passes_with_us_wherever_it_passes_without(tmp_path, package):
    _, plain = passing(package, tmp_path)
    result, ours = passing(package, tmp_path, "-m", "allocator", "run", "--json")
    stats = json.loads(result.stderr.splitlines()[-1])["stats"]
    lost = plain - ours
    print(f"{package}: {len(plain)} pass without, {len(ours)} with; lost: {sorted(lost)}")
    assert len(plain) > 4000
    assert {name for name in lost if not any(word in name for word in EXCUSED)} == set()
    assert (stats["numpy_allocations"] > 100_000, stats["faults"]) == (True, 0)
