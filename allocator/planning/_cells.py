"""Reads single cells. A ValueError's message goes after the column's name and the cell."""

import contextlib
import re
import string
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from allocator._sizes import parse_size

_GAP = re.compile(r"(-?\d+)-(-?\d+)(?:@(\d+):(\d+))?")
_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes", "y", "x"), True)
_FLAGS |= dict.fromkeys(("0", "0.0", "false", "no", "n"), False)


class Notation(NamedTuple):
    """What the file as a whole says about `1,000` and `1.000`."""

    comma_groups_thousands: bool
    has_three_decimals: bool


def shows_three_decimals(cells: Iterable[str]) -> bool:
    """Whether any is a number such as `1024.000`, whose point cannot group thousands."""
    return any(re.fullmatch(r"\s*(0|\d{4,20})\.000\s*", cell) for cell in cells)


def read_integer(cell: str, notation: Notation, *, units: bool) -> int:
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if not text:
        raise ValueError("is missing")
    if len(text) > 100:
        raise ValueError("is too long to be a number")
    text = _without_grouping(text, notation)
    if re.fullmatch(r"[-+]?\d+", text):
        number = int(text)
    elif re.fullmatch(r"0[xX][0-9a-fA-F]+", text):
        number = int(text, 16)
    elif re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,3})?", text):
        number = _read_decimal(text, units)
    elif units and text[-1].isalpha() and text[0].isdigit():
        number = _read_size(text)
    else:
        raise ValueError("is not a number")
    if not -(2**63) <= number < 2**63:
        raise ValueError("does not fit in 64 bits: it must be below 2^63")
    return number


def _without_grouping(text: str, notation: Notation) -> str:
    grouped = re.fullmatch(
        r"([-+]?[1-9]\d{0,2}([,.'\u2019\s])\d{3}(\2\d{3})*)(?!\2)([.,]0*)?", text
    )
    if grouped is None:
        return text
    digits, mark, more_groups, decimals = grouped.groups()
    if (
        mark not in ",."
        or more_groups
        or decimals
        or (mark == "," and notation.comma_groups_thousands)
    ):
        return digits.replace(mark, "")
    if notation.has_three_decimals:
        return text
    plain = digits.replace(mark, "")
    raise ValueError(f"is ambiguous: it is a fraction, or {plain}; write it with no separator")


def _read_size(text: str) -> int:
    number = text.rstrip(string.ascii_letters)
    with contextlib.suppress(ValueError):
        # parse_size rounds down, which would make a buffer too small.
        count = parse_size(text, int)
        if count == Fraction(number) * parse_size("1" + text.removeprefix(number), int):
            return count
    raise ValueError("is not a whole number of bytes, or a size such as 4KiB")


def _read_decimal(text: str, units: bool) -> int:
    number = Decimal(text.replace(",", "."))
    if number != int(number):
        raise ValueError("is a fraction of a byte" if units else "is not a whole number")
    # This is how spreadsheets write a number that is too wide for them.
    _, digits, exponent = number.as_tuple()
    if "E+" in text and len(digits) > 2 and int(exponent) > 0:
        raise ValueError("may have been rounded by a spreadsheet; write all its digits")
    return int(number)


def read_flag(cell: str) -> bool:
    if (flag := _FLAGS.get(cell.strip().lower())) is None:
        raise ValueError("is not 1 or 0; the offset itself goes in the column 'offset'")
    return flag


def read_gaps(cell: str, closed: bool) -> list[tuple[int, int, int, int]]:
    gaps = []
    for word in cell.split():
        if len(word) > 100 or not (match := _GAP.fullmatch(word)):
            raise ValueError("is not a list of lo-hi or lo-hi@from:to, with spaces between")
        lower, upper, kept_from, kept_to = (int(part or 0) for part in match.groups())
        gaps.append((lower, upper + closed, kept_from, kept_to))
    return gaps
