"""Runs the manual's programs, and follows its links."""

import re

import pytest
from support import ROOT, python, run

import allocator

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{i}")
        for page in PAGES
        for i, code in enumerate(re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text()))
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_block(code, tmp_path):
    assert python(code, cwd=tmp_path).stderr == ""


@pytest.mark.parametrize("code", blocks("cpp"))
def test_cpp_block(code, tmp_path):
    home, program = allocator.get_library_dir(), tmp_path / "program"
    linking = f"-L{home}", f"-Wl,-rpath,{home}", "-lallocator"
    run(
        "g++",
        "-std=c++17",
        f"-I{allocator.get_include()}",
        "-xc++",
        "-",
        *linking,
        "-o",
        program,
        input=code,
    )
    run(program)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
