from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib import image
from problems import scattered, solved
from support import MiB, python

from allocator import tracing
from allocator.planning import Lifetimes
from allocator.planning._drawing import draw_plan
from allocator.planning._held import held_periods

HOSTILE = "<script>x</script>$\\a$&"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text.append(data.strip())


def axes_of(lifetimes):
    plan = solved(lifetimes)
    figure = draw_plan(lifetimes, held_periods(lifetimes), plan.offsets, plan.lower_bound, None)
    return figure.axes[0]


def test_each_block_is_drawn_where_it_is_held():
    lifetimes = Lifetimes([0, 2, 6], [6, 4, 9], [10, 8, 10], gaps={0: [(2, 4)]}, alias={2: 0})
    [blocks] = axes_of(lifetimes).collections
    boxes = sorted(tuple(path.get_extents().extents) for path in blocks.get_paths())
    assert boxes == [(0, 0, 2, 10), (2, 0, 4, 8), (4, 0, 9, 10)]


def test_names_stay_text(tmp_path):
    solved(Lifetimes([0, 0], [1, 1], [8, 8], [HOSTILE, "bell\a"])).plot(tmp_path / "plan.svg")
    texts = {element.text for element in ElementTree.parse(tmp_path / "plan.svg").iter()}
    assert {HOSTILE, "bell?"} <= texts


@pytest.mark.parametrize("count", [3000, pytest.param(100_000, marks=pytest.mark.full)])
def test_a_large_plan_makes_small_files_that_show_it(tmp_path, count):
    plan = solved(Lifetimes(**scattered(count, 0)), effort=0.01)
    plan.plot(tmp_path / "plan.svg")
    plan.plot(tmp_path / "plan.PNG")
    assert (tmp_path / "plan.svg").stat().st_size < 3 * MiB
    assert "<image" in (tmp_path / "plan.svg").read_text()
    assert (image.imread(tmp_path / "plan.PNG")[..., :3].min(axis=2) < 0.9).mean() > 0.2


def test_thinning_a_curve_keeps_its_peak():
    lower = np.arange(50_000)
    lifetimes = Lifetimes(lower, lower + 1, np.where(lower == 31_337, 999, 1))
    live_bytes = axes_of(lifetimes).lines[0].get_ydata()
    assert (len(live_bytes) < 2000, live_bytes.max()) == (True, 999)


def test_the_report_names_who_holds_the_peak_and_stands_alone(tmp_path):
    columns = {
        "framework": ["torch", "torch", HOSTILE, "numpy"],
        "site": ["a.py:1", "a.py:1", HOSTILE, "b.py:2"],
    }
    lifetimes = Lifetimes([0, 1, 2, 5], [4, 4, 3, 6], np.array([3, 3, 5, 9]) * MiB, columns=columns)
    figures = tracing.report(lifetimes, tmp_path / "page.html", title=HOSTILE)
    assert [tuple(site.values()) for site in figures["sites"]] == [
        ("a.py:1", "torch", 6 * MiB, 2),
        (HOSTILE, HOSTILE, 5 * MiB, 1),
    ]
    assert (
        figures["peak_live_bytes"] == figures["planned_bytes"] == 11 * MiB <= figures["arena_bytes"]
    )
    page = Page(tmp_path / "page.html")
    assert (page.tags.count("svg"), "script" in page.tags) == (2, False)
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert {"a.py:1", "54.5%", "numpy", HOSTILE} <= set(page.text)


@pytest.mark.parametrize(
    "row", [[], [(0, 1, 0)], [(-(2**63), 2**63 - 1, 2**62)], [(2**60, 2**60 + 1, 5)]]
)
def test_extreme_inputs_are_drawn(tmp_path, row):
    tracing.report(Lifetimes(*np.array(row, np.int64).reshape(-1, 3).T), tmp_path / "page.html")
    assert Page(tmp_path / "page.html").tags.count("svg") == 2


def test_a_missing_matplotlib_names_the_extra(tmp_path):
    (tmp_path / "t.csv").write_text("lower,upper,size\n0,1,8\n")
    code = "import sys, allocator.cli as c; sys.modules['matplotlib'] = None; sys.exit(c.main())"
    result = python(code, "plan", "t.csv", "--plot", "t.svg", cwd=tmp_path, status=2)
    assert "install the 'plot' extra" in result.stderr
