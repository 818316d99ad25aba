"""Finds a number such as `1,024` that was left unquoted, and so has spilled into the next cell."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence

from allocator.planning._table import Table

#: After a number and a comma, these are hardly anything but its last digits.
PADDED_GROUPS = frozenset(f"{number:03}" for number in range(100))

_NEEDED = "id", "lower", "upper", "size"
_BYTE_COUNTS = "size", "alignment", "offset", "alias_offset"
_SPLIT = re.compile(r" *[1-9]\d{0,2},\d{3}(\.0*)?\s*")


def refuse_split_numbers(table: Table, names: Sequence[str], lines: Iterable[int]) -> None:
    """`16,128` may as well be a size and an alignment, so it takes a second sign to be doubted."""
    if table.delimiter != "," or not (table.is_ragged or table.has(rb",0\d\d(?!\d)")):
        return
    has_warned = False
    for line, width, name, text in _candidates(table, names, lines):
        cause = (
            f"{name} ({text!r}) may be one number or two cells; "
            "leave out the comma, or put a space after it"
        )
        if ",0" in text or (name in _BYTE_COUNTS and width > len(names)):
            raise table.fail(line, cause)
        if name in _BYTE_COUNTS and width > table.fewest_cells and not has_warned:
            message = f"allocator: {table.fail(line, cause)}. It is read as two"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
            has_warned = True


def _candidates(
    table: Table, names: Sequence[str], lines: Iterable[int]
) -> Iterator[tuple[int, int, str, str]]:
    """The line, its number of cells, the column, and the two cells as they are written."""
    needed = 1 + max(i for i, name in enumerate(names) if name in _NEEDED)
    numeric = [i for i, name in enumerate(names) if name in ("lower", "upper", *_BYTE_COUNTS)]
    for line, text in table.texts_of(lines):
        cells = re.sub(r'"[^"]*"?', '""', text).split(",")
        for i in numeric if len(cells) > needed else ():
            if _SPLIT.fullmatch(pair := ",".join(cells[i : i + 2])):
                yield line, len(cells), names[i], pair.strip()
