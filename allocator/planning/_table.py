"""Finds the header and the rows of a CSV file of lifetimes."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from allocator._files import AnyPath
from allocator.planning._cells import read_integer
from allocator.planning._escaping import COMMENT_STARTS, unescape
from allocator.planning._native import MOST_BUFFERS

MOST_BYTES, MOST_COLUMNS, LONGEST_HEADER = 2 << 30, 256, 100_000
REQUIRED = "lower", "upper", "size"
#: minimalloc has these other names. Its `end` also means that intervals are closed.
_SYNONYMS = {"buffer": "id", "buffer_id": "id", "begin": "lower", "start": "lower", "end": "upper"}
#: This comment is added after the last line, where an open quote swallows it. No file holds it.
_END = "# end\udc00"


def fold(name: str) -> str:
    plain = re.sub(r"[(\[]bytes?[)\]]|^#|[*:]$", "", name.strip().lower())
    return re.sub(r"[\s_-]+", "_", plain.strip())


def meaning_of(name: str) -> str:
    return _SYNONYMS.get(fold(name), fold(name))


def is_for_later_releases(name: str) -> bool:
    """The prefix is reserved for columns that change what a file means, so none may be ignored."""
    return name.lower().lstrip("# \t").startswith("allocator:")


def looks_like_open_quote(cell: str, delimiter: str) -> bool:
    """Whether a cell of several lines holds rows that a stray quote has swallowed."""
    rows = (text.split(delimiter) for text in cell.splitlines()[1:])
    return cell.endswith(_END) or any(sum(c.strip().isdigit() for c in row) >= 3 for row in rows)


class Table:
    """A file's `header` as written, the `names` that it stands for, and the rows under it."""

    def __init__(self, path: AnyPath) -> None:
        self.file, self.data = str(path), _as_utf8(_read(Path(path)), path)
        self.header_line, self.delimiter, self.header = self._find_header()
        self.names = [meaning_of(name) for name in self.header]
        #: The places of lower, upper and size in a row.
        self.places = [self.names.index(name) for name in REQUIRED]
        #: The numbers of cells in the header and in the rows that have been read.
        self.widths = {len(self.header)}
        if _line_ends(self.data) > MOST_BUFFERS:
            _check_rows(self.file, _line_ends(self.data.rstrip()) + 1 - self.header_line)
        # Sorting a sheet puts rows right above its header. A blank line sets a title apart.
        above = self.header_line - 1
        for text in itertools.islice(self.lines(), max(above - 1, 0), above):
            if text[0] != "#" and self.is_valid_row(_split(text, self.delimiter)):
                raise self.fail(above, "this row is above the header; move the header to the top")

    def fail(self, line: int, cause: str) -> ValueError:
        return ValueError(f"{self.file}, line {line}: {cause}")

    def lines(self) -> Iterator[str]:
        return io.TextIOWrapper(io.BytesIO(self.data), "utf-8-sig", newline="")

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Gives each buffer's line, and as many cells as the header has."""
        lines = itertools.chain(itertools.islice(self.lines(), self.header_line, None), [_END])
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        width, line = len(self.header), self.header_line + 1
        try:
            for row in reader:
                end = self.header_line + reader.line_num
                if end > line and any(looks_like_open_quote(cell, self.delimiter) for cell in row):
                    raise self.fail(line, "a quote is left open")
                if len(row) == width and row[0].lstrip()[:1] not in ("", "#"):
                    yield line, row
                elif row and self._is_buffer(line, row):
                    if any(cell.strip() for cell in row[width:]):
                        raise self.fail(
                            line, f"it has {len(row)} cells, but the header has {width}"
                        )
                    self.widths.add(len(row))
                    yield line, (row + [""] * width)[:width]
                line = end + 1
        except csv.Error as error:
            raise self.fail(line, f"{error}; is a quote left open?") from None

    def _is_buffer(self, line: int, row: list[str]) -> bool:
        """Blank rows and comments are not, but a comment that could be one is refused."""
        first, *others = [cell for cell in map(str.strip, row) if cell] or ["#"]
        if not first.startswith(COMMENT_STARTS):
            return bool(others) or not first.startswith("#")
        has_cells = all(0 < i < len(row) for i in self.places)
        if has_cells and sum(bool(re.match(r"\s*[-+]?\d", row[i])) for i in self.places) >= 2:
            raise self.fail(line, f"{first!r:.60} may begin a comment or a row; delete it or its #")
        return False

    def is_valid_row(self, row: list[str]) -> bool:
        """Whether the cells give a life and a size above zero."""
        with contextlib.suppress(IndexError, ValueError):
            marks = {".": "", ",": ""}
            lower, upper, size = (read_integer(row[i], None, marks, True) for i in self.places)
            return lower <= upper and size > 0
        return False

    def _find_header(self) -> tuple[int, str, list[str]]:
        """Takes the line and the delimiter that give most of the required columns."""
        filled = ((line, text) for line, text in enumerate(self.lines(), 1) if text.strip())
        # Comments are tried last: one is the header only in files such as numpy.savetxt writes.
        texts = sorted(itertools.islice(filled, 100), key=lambda entry: entry[1].startswith("#"))
        missing, best = list(REQUIRED), None
        for (line, text), delimiter in itertools.product(texts, ",;\t|"):
            header = _split(text, delimiter)
            names = set(map(meaning_of, header[:MOST_COLUMNS]))
            if len(absent := [name for name in REQUIRED if name not in names]) < len(missing):
                missing, best = absent, (line, text, delimiter, header)
            if not missing:
                break
        if best is None:
            raise ValueError(f"{self.file} has no header with lower, upper and size")
        line, text, delimiter, header = best
        for name in filter(is_for_later_releases, header):
            cause = f"the column {name!r:.80} shows that the file is from a later release"
            raise self.fail(line, f"{cause}; upgrade device-allocator")
        if missing:
            raise self.fail(line, f"the header has no column {' or '.join(missing)}")
        if len(text) > LONGEST_HEADER:
            raise self.fail(line, f"a header has at most {LONGEST_HEADER:,} characters")
        if any(header[MOST_COLUMNS:]):  # A spreadsheet may write thousands of empty columns.
            raise self.fail(line, f"it has more than the limit of {MOST_COLUMNS} columns")
        return line, delimiter, header[:MOST_COLUMNS]


def _split(text: str, delimiter: str) -> list[str]:
    reader = csv.reader([text[:LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True)
    return [unescape(cell) for cell in next(reader)]


def _read(path: Path) -> bytes:
    """Reads in pieces, so that a pipe with no end is refused as soon as it passes a limit."""
    data, lines, size = io.BytesIO(), 0, path.stat().st_size
    with path.open("rb") as file:
        while max(size, data.tell()) <= MOST_BYTES:
            if not data.write(piece := file.read(8 << 20)):
                return data.getvalue()
            lines += _line_ends(piece)
            # The allowance is for a title, and for the blank lines that end a killed trace.
            _check_rows(str(path), lines - 100_000)
    raise ValueError(f"{path} is larger than the limit of 2 GiB")


def _check_rows(file: str, count: int) -> None:
    if count > MOST_BUFFERS:
        raise ValueError(f"{file} has more than the limit of {MOST_BUFFERS:,} rows")


def _as_utf8(data: bytes, path: AnyPath) -> bytes:
    """Spreadsheets on Windows save UTF-16 or Windows-1252, unless they are asked for UTF-8."""
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError(f"{path} is a workbook or an archive; save it as plain CSV")
    detected = json.detect_encoding(data)
    for encoding in (detected, "cp1252") if detected == "utf-8" else (detected,):
        with contextlib.suppress(UnicodeError):
            return data.decode(encoding).encode()
    raise ValueError(f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252")


def _line_ends(data: bytes) -> int:
    return max(data.count(b"\n"), data.count(b"\r"))
