"""The fenced blocks of the README and of docs/."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"(?ms)^ *(?P<fence>```+|~~~+)(?P<tag>[^\n]*)\n(?P<text>.*?)^ *(?P=fence)$")


class Block(NamedTuple):
    page: Path
    line: int
    tag: str
    text: str

    def __str__(self):
        return f"{self.page.stem}-{self.line}-{self.tag}"


def blocks_of(page):
    whole = page.read_text()
    return [
        Block(page, whole.count("\n", 0, m.start()) + 1, m["tag"], textwrap.dedent(m["text"]))
        for m in FENCED.finditer(whole)
    ]


BLOCKS = [block for page in PAGES for block in blocks_of(page)]
