import json

import pytest
from markers import full
from support import ROOT, MiB, cli


def test_compare_measures_each_side_on_its_own():
    # The program holds 200 MiB only when it runs on the arena.
    code = "import sys; print(len(b'x' * (('allocator' in sys.modules) * 200 << 20)))"
    report = json.loads(cli("compare", "--json", "--repeat", 2, "-c", code).stdout)
    assert report["without"]["peak_rss_bytes"] < 16 * MiB
    assert report["with"]["peak_rss_bytes"] > 200 * MiB
    assert report["speedup"] == report["without"]["seconds"] / report["with"]["seconds"]
    assert report["same_output"] is False


@pytest.mark.parametrize(
    "program",
    [["-c", "print(1)"], full([ROOT / "examples/option_prices.py"])],
    ids=["tiny", "demo"],
)
def test_compare_prints_a_table_and_says_that_the_output_was_the_same(program):
    *table, verdict = cli("compare", *program).stdout.splitlines()
    assert [row[:12].strip() for row in table[1:]] == [
        "time",
        "CPU time",
        "peak RSS",
        "page faults",
    ]
    assert verdict == "The output was the same."


def test_compare_shows_why_a_program_failed():
    result = cli("compare", "--limit", "1M", "-c", "import numpy; numpy.ones(1 << 20)", status=1)
    assert "with the arena, the program ended with status 1" in result.stderr
    assert "cpu cannot allocate 8 MiB" in result.stderr


def test_devices_lists_what_can_be_served_and_why_not():
    report = json.loads(cli("devices", "--json").stdout)
    cpu, *others = report["devices"]
    assert (cpu["device"], cpu["available"], cpu["memory_bytes"] > 0) == ("cpu", True, True)
    assert all(device["available"] or device["reason"] for device in others)
    assert report["providers"]["migraphx"]["CPU_OUTPUT"] == "rocm_pinned:0"
    assert "migraphx rocm:0 cpu rocm_pinned:0" in " ".join(cli("devices").stdout.split())
