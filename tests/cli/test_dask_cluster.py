import sys

import pytest
from support import ROOT, run


@pytest.mark.full
def test_workers_that_a_nanny_spawns_are_on_the_arena():
    """The benchmark itself fails if a worker is not as its contender says, or a result differs."""
    options = "--scale=1", "--idle=0", "--contenders", "plain", "allocator"
    table = run(sys.executable, ROOT / "bench/dask_cluster.py", *options).stdout
    plain, ours = (int(row.split()[-3].replace(",", "")) for row in table.splitlines()[2:])
    assert plain == 0
    assert ours > 200
