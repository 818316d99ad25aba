"""Sizes, against exact fractions and the table of docs/arenas.md."""

import math
import string
from fractions import Fraction

from allocator._sizes import format_size, parse_size

SEEDS = [b"4096", b"1_000", b"1e6", b"12 bytes", b"8 gb", b"1.5Gi", b".5KiB", b"12.5%", b"-1"]
WORDS = [
    "bytes",
    "KiB",
    "EB",
    "Pi",
    "e-",
    "e+",
    "100%",
    "_0",
    str(2**63),
    "\u0663",
    "\u212a",
    "\xa0",
]
TOTAL = 1_000_003

UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1, "%": Fraction(TOTAL, 100)}
for power, prefix in enumerate("kmgtpe", 1):
    UNITS[prefix] = UNITS[prefix + "i"] = 1024**power
    for word in ("b", "byte", "bytes"):
        UNITS[prefix + word], UNITS[prefix + "i" + word] = 1000**power, 1024**power


def expected(text):
    """Returns the number of bytes that `text` means, or None if it must be refused."""
    plain = text.strip().lower()
    number = plain.rstrip(string.ascii_lowercase + "%")
    unit, number = plain[len(number) :], number.rstrip()
    mantissa, _, exponent = number.partition("e")
    if len(text) > 100 or unit not in UNITS or number.startswith("-") or "/" in number:
        return None
    if "_" in mantissa.partition(".")[2] + exponent or len(exponent.lstrip("+-")) > 3:
        return None
    try:
        amount = Fraction(number)
    except ValueError:
        return None
    if (unit == "%" and amount > 100) or (UNITS[unit] == 1 and amount.denominator != 1):
        return None
    count = math.floor(amount * UNITS[unit])
    return count if count < 2**63 else None


def check(data, folder):
    text = data.decode(errors="replace")
    try:
        count = parse_size(text, lambda: TOTAL)
    except ValueError as error:
        assert expected(text) is None
        assert "size" in str(error)
        return
    assert count == expected(text)
    if count < 2**62:
        assert abs(parse_size(format_size(count), int) - count) <= count / 20
