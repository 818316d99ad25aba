import csv
from statistics import fmean

import pytest
from flavours import run_program
from support import MiB

#: The program takes this many phases to go once through all its sizes.
CYCLE = 17


def assert_flat(rows):
    """Compares the last third with the first. Both hold whole cycles, and so the same sizes."""
    third = len(rows) // 3
    for name, margin in ("rss", 1.15), ("metadata", 1.2), ("mappings", 1.3), ("addresses", 1.3):
        early, late = (fmean(row[name] for row in part) for part in (rows[:third], rows[-third:]))
        print(f"{name}: {early:.0f} at first, {late:.0f} at last")
        assert late <= margin * early, name


@pytest.mark.full
def test_ten_minutes_of_changing_sizes_leave_the_footprint_flat():
    output = run_program("plain", "soak", 1, 12 * CYCLE, 600).stdout
    rows = [{k: int(v) for k, v in row.items()} for row in csv.DictReader(output.splitlines())]
    assert len(rows) == 12 * CYCLE
    assert rows[-1]["allocations"] > 30_000_000
    assert_flat(rows)
    assert max(row["rss"] for row in rows) < 3 * max(row["live"] for row in rows)
    assert max(row["metadata"] for row in rows) < 8 * MiB
    assert max(row["mappings"] for row in rows) < 500
