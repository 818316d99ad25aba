"""Sizes as people type and read them."""

import operator
import re
from collections.abc import Callable
from typing import SupportsIndex, TypeAlias

Size: TypeAlias = SupportsIndex | float | str

LARGEST = 2**63 - 1
_PREFIXES = "kmgtpe"
_LONGEST_TEXT = 100
_DIGITS = r"\d+(?:_\d+)*"
_SIZE = (
    rf"(?P<sign>[-+]?)(?=\.?\d)(?P<whole>{_DIGITS})?(?:\.(?P<fraction>\d*))?"
    r"(?:e(?P<exponent>[-+]?\d{1,3}))?\s*"
    rf"(?:(?P<percent>%)|(?P<prefix>[{_PREFIXES}])?(?P<binary>(?(prefix)i))?(?P<bytes>b|bytes?)?)"
)


def parse_size(size: Size, total: Callable[[], int]) -> int:
    """Bytes from a number or from text: `GB` is 10^9, `G` and `GiB` 2^30, `%` is of `total()`."""
    if isinstance(size, str):
        count = _parse_text(size, total)
    elif isinstance(size, float) and size.is_integer():
        count = int(size)
    elif isinstance(size, SupportsIndex) and not isinstance(size, bool):
        count = operator.index(size)
    else:
        raise TypeError(f"a size is a whole number or text such as '8GiB', not {size!r:.60}")
    if count < 0:
        raise ValueError("a size cannot be negative" + (f": {count}" if count > -LARGEST else ""))
    if count > LARGEST:
        raise ValueError(f"size of 2^{count.bit_length() - 1} bytes or more is too large")
    return count


def _parse_text(text: str, total: Callable[[], int]) -> int:
    if len(text) > _LONGEST_TEXT or not (match := re.fullmatch(_SIZE, text.strip().lower())):
        advice = "leave out the comma, or use a decimal point; " if "," in text else ""
        raise ValueError(
            f"{text[:_LONGEST_TEXT]!r} is not a size: {advice}write it as 4096, 1.5G, 8GiB or 50%"
        )
    if match["sign"] == "-":
        raise ValueError(f"a size cannot be negative: {text!r}")

    # The arithmetic is in integers, so that "1.1GB" is exact.
    fraction = match["fraction"] or ""
    exponent = int(match["exponent"] or 0) - len(fraction)
    numerator: int = int((match["whole"] or "0") + fraction) * 10 ** max(exponent, 0)
    denominator: int = 10 ** max(-exponent, 0)
    if match["percent"]:
        if numerator > 100 * denominator:
            raise ValueError(f"size {text!r} is more than all of the memory")
        if not (whole := total()):
            raise ValueError(f"size {text!r} is of a device whose size is not known")
        return numerator * whole // (100 * denominator)
    if match["prefix"]:
        base = 1000 if match["bytes"] and not match["binary"] else 1024
        numerator *= base ** (_PREFIXES.index(match["prefix"]) + 1)
    elif numerator % denominator:
        raise ValueError(f"size {text!r} is a fraction of a byte: add a unit, as in 1.5G")
    return numerator // denominator


def format_size(count: int) -> str:
    """As the core's messages have it: `512 B`, `7.8 GiB`."""
    power = min(max(count.bit_length() - 1, 0) // 10, len(_PREFIXES))
    unit = _PREFIXES[power - 1].upper() + "iB" if power else "B"
    return f"{count / 1024**power:.1f}".removesuffix(".0") + " " + unit
