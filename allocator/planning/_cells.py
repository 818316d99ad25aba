"""Reads single cells. A ValueError's message goes after the column's name and the cell."""

import contextlib
import re
import string
from collections.abc import Iterable, Mapping
from decimal import Decimal
from fractions import Fraction

from allocator._sizes import parse_size

_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}([,.'\u2019\s])\d{3}(\2\d{3})*)(?!\2)([.,]0*)?")
_GAP = re.compile(r"(-?\d{1,40})-(-?\d{1,40})(?:@(\d{1,40}):(\d{1,40}))?")
_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes", "y", "x"), True)
_FLAGS |= dict.fromkeys(("0", "0.0", "false", "no", "n"), False)


def find_marks(cells: Iterable[str], delimiter: str) -> dict[str, str]:
    """Maps the mark in `2.000` or `2,000` to "." or "", where a file's numbers settle which."""
    decimal, grouping = set(), {delimiter}
    for cell in cells:
        if match := re.fullmatch(r"\s*(?:0|\d{4,20})([.,])000\s*", cell):
            decimal.add(match[1])
        elif (match := _GROUPED.fullmatch(cell.strip())) and (match[3] or match[4]):
            grouping.add(match[2])
    marks = {delimiter: ""} | dict.fromkeys(decimal, ".")
    return {mark: marks[mark] for mark in marks.keys() - (decimal & grouping)}


def read_integer(cell: str, blank: int | None, marks: Mapping[str, str], units: bool) -> int:
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if not text and blank is not None:
        return blank
    if not 0 < len(text) <= 100:
        raise ValueError("is too long to be a number" if text else "is missing")
    if grouped := _GROUPED.fullmatch(text):
        digits, mark, more_groups, decimals = grouped.groups()
        meaning = "" if mark not in ",." or more_groups or decimals else marks.get(mark)
        if meaning is None:
            raise ValueError(f"is ambiguous: {mark!r} may begin a fraction; write only the digits")
        text = digits.replace(mark, meaning)
    if re.fullmatch(r"[-+]?\d+(_\d+)*|0[xX][0-9a-fA-F]+", text):
        number = int(text, 16 if "x" in text.lower() else 10)
    elif re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,3})?", text):
        number = _read_decimal(text)
    elif units and text[-1].isalpha() and text[0].isdigit():
        number = _read_size(text)
    else:
        raise ValueError("is not a number")
    if not -(2**63) <= number < 2**63:
        raise ValueError("does not fit in 64 bits: it must be below 2^63")
    return number


def _read_size(text: str) -> int:
    number = text.rstrip(string.ascii_letters)
    with contextlib.suppress(ValueError):
        # parse_size rounds down, which would make a buffer too small.
        count = parse_size(text, int)
        if count == Fraction(number) * parse_size("1" + text.removeprefix(number), int):
            return count
    raise ValueError("is not a whole number of bytes, or a size such as 4KiB")


def _read_decimal(text: str) -> int:
    number = Decimal(text.replace(",", "."))
    if number != int(number):
        raise ValueError("is not a whole number")
    # A spreadsheet writes a number that is too wide for its cell as 1.05E+06.
    _, digits, exponent = number.as_tuple()
    if "E+" in text and len(digits) > 2 and int(exponent) > 0:
        raise ValueError("may have been rounded by a spreadsheet; write all its digits")
    return int(number)


def read_flag(cell: str) -> bool:
    if (flag := _FLAGS.get(cell.lower())) is None:
        raise ValueError("is not 1 or 0; the offset itself goes in the column 'offset'")
    return flag


def read_gaps(cell: str, closed: bool) -> list[tuple[int, int, int, int]]:
    gaps = []
    for word in cell.split():
        if not (match := _GAP.fullmatch(word)):
            raise ValueError("is not a list of lo-hi or lo-hi@from:to, with spaces between")
        lower, upper, kept_from, kept_to = map(int, match.groups("0"))
        gaps.append((lower, upper + closed, kept_from, kept_to))
    return gaps
