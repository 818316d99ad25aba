"""Reads problems, plans and traces from CSV: minimalloc's columns, and ours for aliases."""

import array
import difflib
import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from allocator._files import AnyPath
from allocator.planning import _cells
from allocator.planning._columns import Integers
from allocator.planning._commas import refuse_split_numbers
from allocator.planning._lifetimes import RESERVED_NAMES, Lifetimes, Origin
from allocator.planning._table import Table, fold, meaning_of

T = TypeVar("T")

#: What a blank cell means in each column of numbers; None where one is not allowed.
BLANKS = {"lower": None, "upper": None, "size": None, "alignment": 1, "alias_offset": 0}
_TOTALS = "total", "totals", "grand_total", "sum"
_NO_OFFSET = -(2**63)
_CONSTRAINTS = "alignment", "offset", "fixed", "gaps", "alias", "alias_offset"


def read_csv(path: AnyPath) -> Lifetimes:
    """Reads a problem, a plan or a trace. An `offset` is fixed, unless `fixed` says otherwise."""
    reader = _Reader(path)
    return reader.lifetimes(reader.fixed_offsets())


def read_plan(path: AnyPath) -> tuple[Lifetimes, Integers]:
    """Reads a file's offsets apart from its lifetimes, as `check` takes them."""
    reader = _Reader(path)
    if "offset" not in reader.numbers:
        raise reader.table.fail(reader.table.header_line, "a plan needs the column offset")
    offsets = reader.column("offset")
    reader.refuse_where(offsets == _NO_OFFSET, "offset is missing")
    return reader.lifetimes(None), offsets


def ends_with_total(ids: Sequence[str], columns: Iterable[Integers]) -> bool:
    """Whether the last row is a spreadsheet's sum of the others."""
    is_named_so = len(ids) > 2 and fold(ids[-1]) in _TOTALS
    return is_named_so and all(column[-1] == sum(column[:-1].tolist()) for column in columns)


class _Reader:
    def __init__(self, path: AnyPath) -> None:
        self.table = Table(path)
        self.lines = array.array("q")
        self._notation = _cells.Notation(self.table.delimiter == ",", has_three_decimals=False)
        names = self._name_columns()
        self.closed = "end" in map(fold, self.table.header)
        self.numbers = {name: array.array("q") for name in names if name in (*BLANKS, "offset")}
        self.texts: dict[str, list[str]] = {name: [] for name in names if name not in self.numbers}
        for lines, columns in self.table.chunks():
            self.lines.extend(lines)
            self._chunk = dict(zip(names, columns, strict=True))
            for name, cells in self._chunk.items():
                if name in self.numbers:
                    self.numbers[name] += self._read_numbers(name, cells, lines)
                elif name == "id":
                    self.texts[name] += map(str.strip, cells)
                else:  # a trace has the same few names on every row
                    self.texts[name] += map(sys.intern, map(str.strip, cells))
        refuse_split_numbers(self.table, names, self.lines)

    def lifetimes(self, fixed: Integers | None) -> Lifetimes:
        numbers: dict[str, Any] = {
            name: self.column(name) for name in BLANKS if name in self.numbers
        }
        if self.closed:
            self.refuse_where(
                numbers["upper"] < numbers["lower"], "end must not be before its start"
            )
            self.refuse_where(numbers["upper"] == 2**63 - 1, "end must be below 2^63 - 1")
            numbers["upper"] = numbers["upper"] + 1
        ids = self.texts.get("id")
        if ids is not None and "" in ids:
            raise self.table.fail(self.lines[ids.index("")], "id is missing")
        if ends_with_total(ids or (), map(self.column, ("lower", "upper", "size"))):
            raise self.table.fail(self.lines[-1], "this is a total, not a buffer; delete it")
        extras = {
            name: cells
            for name, cells in self.texts.items()
            if name not in RESERVED_NAMES and (name.strip("_") or any(cells))
        }
        return Lifetimes(
            **numbers,
            ids=ids,
            fixed=fixed,
            gaps=self._read_filled("gaps", functools.partial(_cells.read_gaps, closed=self.closed)),
            alias=self._read_aliases(ids),
            columns=extras,
            _origin=Origin(self.table.file, self.lines),
        )

    def fixed_offsets(self) -> Integers | None:
        flags = self._read_filled("fixed", _cells.read_flag) or {}
        if "offset" not in self.numbers:
            if flags:
                raise self.table.fail(self.table.header_line, "fixed needs the column offset")
            return None
        offsets, wanted = self.column("offset"), np.full(len(self.lines), -1)
        wanted[list(flags)] = list(flags.values())
        self.refuse_where((wanted == 1) & (offsets == _NO_OFFSET), "it is fixed, but has no offset")
        is_fixed = (wanted != 0) & (offsets != _NO_OFFSET)
        self.refuse_where(
            is_fixed & (offsets < 0), "offset cannot be negative; leave a free one blank"
        )
        return np.where(is_fixed, offsets, -1)

    def column(self, name: str) -> Integers:
        return np.asarray(self.numbers[name], np.int64)

    def refuse_where(self, faults: npt.NDArray[np.bool_], cause: str) -> None:
        if faults.any():
            raise self.table.fail(self.lines[faults.argmax()], cause)

    def _name_columns(self) -> list[str]:
        """Ours by their meaning, and the others as they are written."""
        names: list[str] = []
        for written in self.table.header:
            name = meaning_of(written)
            if name not in RESERVED_NAMES:
                self._warn_if_misspelt(written)
                name = written
                while name in names:
                    name += "_"
            elif name in names:
                other = self.table.header[names.index(name)]
                cause = f"the columns {other!r} and {written!r} both give {name}; keep one"
                raise self.table.fail(self.table.header_line, cause)
            names.append(name)
        return names

    def _warn_if_misspelt(self, written: str) -> None:
        name = fold(written)
        alike = difflib.get_close_matches(name, _CONSTRAINTS, 1, 0.7)
        for constraint in alike or [word for word in _CONSTRAINTS if word in name][:1]:
            cause = (
                f"the column {written!r} is not a constraint; rename it if you mean {constraint}"
            )
            message = f"allocator: {self.table.fail(self.table.header_line, cause)}"
            warnings.warn(message, RuntimeWarning, stacklevel=5)

    def _read_numbers(
        self, name: str, cells: Sequence[str], lines: list[int]
    ) -> "array.array[int]":
        blank = BLANKS.get(name, _NO_OFFSET)
        try:
            plain = map(int, cells) if blank is None else (int(cell or blank) for cell in cells)
            return array.array("q", plain)
        except (ValueError, OverflowError):
            pass
        numeric = (cell for column in self.numbers for cell in self._chunk[column])
        if not self._notation.has_three_decimals and _cells.shows_three_decimals(numeric):
            self._notation = self._notation._replace(has_three_decimals=True)
        units = name not in ("lower", "upper")

        def read(cell: str) -> int:
            if blank is not None and not cell.strip():
                return blank
            return _cells.read_integer(cell, self._notation, units=units)

        pairs = zip(cells, lines, strict=True)
        return array.array("q", (self._read_cell(name, *pair, read) for pair in pairs))

    def _read_aliases(self, ids: list[str] | None) -> dict[int, str] | None:
        """A data frame writes the id 7 as `7.0` in a column that has blanks."""
        known = set(ids or ()) if "alias" in self.texts else set()
        return self._read_filled(
            "alias", lambda name: name if name in known else name.removesuffix(".0")
        )

    def _read_filled(self, name: str, read: Callable[[str], T]) -> dict[int, T] | None:
        """By row, for the cells that are not blank."""
        if name not in self.texts:
            return None
        filled = ((row, cell) for row, cell in enumerate(self.texts[name]) if cell)
        return {row: self._read_cell(name, cell, self.lines[row], read) for row, cell in filled}

    def _read_cell(self, name: str, cell: str, line: int, read: Callable[[str], T]) -> T:
        try:
            return read(cell)
        except ValueError as error:
            shown = f" ({cell.strip()!r:.60})" if cell.strip() else ""
            raise self.table.fail(line, f"{name}{shown} {error}") from None
