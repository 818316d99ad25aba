"""Finds a number such as `1,024` that was left unquoted, and so has spilled into the next cell."""

import functools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence

from allocator.planning._table import Table, meaning_of

#: After a number and a comma, these are hardly anything but its last digits.
PADDED_GROUPS = frozenset(f"{number:03}" for number in range(100))

_NEEDED = "id", "lower", "upper", "size"
_BYTE_COUNTS = "size", "alignment", "offset", "alias_offset"
_SPLIT = re.compile(r" *[1-9]\d{0,2},\d{3}(\.0*)?\s*")


def refuse_split_numbers(table: Table, names: Sequence[str], lines: Sequence[int]) -> None:
    """`16,128` may as well be a size and an alignment, so it takes a second sign to be doubted."""
    if table.delimiter != "," or not (table.is_ragged or table.has(rb",0\d\d(?!\d)")):
        return
    has_warned = False
    padded = functools.cache(lambda: _padded_columns(table, lines))
    for line, width, place, text in _candidates(table, names, lines):
        name = names[place]
        cause = (
            f"{name} ({text!r}) may be one number or two cells; "
            "leave out the comma, or put a space after it"
        )
        is_odd = ",0" in text and (width > len(names) or place + 1 not in padded())
        if is_odd or (name in _BYTE_COUNTS and width > len(names)):
            raise table.fail(line, cause)
        if name in _BYTE_COUNTS and width > table.fewest_cells and not has_warned:
            message = f"allocator: {table.fail(line, cause)}. It is read as two"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
            has_warned = True


def _cells_of(text: str) -> list[str]:
    return re.sub(r'"[^"]*"?', '""', text).split(",")


def _padded_columns(table: Table, lines: Iterable[int]) -> set[int]:
    """Those of aliases, and those that have a cell like `007` where no number can have spilled."""
    padded = {i for i, name in enumerate(table.header) if meaning_of(name) == "alias"}
    for _, text in table.texts_of(lines):
        cells = _cells_of(text.rstrip())
        for i in range(1, len(cells)) if len(cells) == len(table.header) else ():
            if cells[i] in PADDED_GROUPS and re.fullmatch(r"0|[1-9]\d{3,}", cells[i - 1]):
                padded.add(i)
    return padded


def _candidates(
    table: Table, names: Sequence[str], lines: Iterable[int]
) -> Iterator[tuple[int, int, int, str]]:
    """The line, its number of cells, the column's place, and the two cells as they are written."""
    needed = 1 + max(i for i, name in enumerate(names) if name in _NEEDED)
    numeric = [i for i, name in enumerate(names) if name in ("lower", "upper", *_BYTE_COUNTS)]
    for line, text in table.texts_of(lines):
        cells = _cells_of(text)
        for i in numeric if len(cells) > needed else ():
            if _SPLIT.fullmatch(pair := ",".join(cells[i : i + 2])):
                yield line, len(cells), i, pair.strip()
