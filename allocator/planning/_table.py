"""Finds the table in a CSV file, however a person or a spreadsheet has saved it."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from allocator._files import AnyPath
from allocator.planning._native import MOST_BUFFERS

MOST_BYTES = 2 << 30
MOST_COLUMNS = 256
LONGEST_HEADER = 100_000
_SEARCHED_LINES = 100
_PIECE_BYTES = 8 << 20
#: So few that the rows die young, and the garbage collector has no reason to run.
_CHUNK_ROWS = 128
#: A last line of our own, which shows whether a quote was left open. No text decodes to it.
_END = "# the end of the file\udc00"
_REQUIRED = ("lower", "upper", "size")

#: minimalloc's other names. `end` also means that intervals are closed.
_SYNONYMS = {"buffer": "id", "buffer_id": "id", "begin": "lower", "start": "lower", "end": "upper"}


def fold(name: str) -> str:
    plain = re.sub(r"[(\[]bytes?[)\]]|^#|[*:]$", "", name.strip().lower())
    return re.sub(r"[\s_-]+", "_", plain.strip())


def meaning_of(name: str) -> str:
    return _SYNONYMS.get(fold(name), fold(name))


def is_comment(first_cell: str) -> bool:
    """`#1` is an id."""
    return first_cell.startswith(("# ", "##"))


def is_for_later_releases(name: str) -> bool:
    """A column that changes what a file means will be named so, and must never be passed over."""
    return name.lower().lstrip("# \t").startswith("allocator:")


def looks_like_open_quote(cell: str, delimiter: str) -> bool:
    """A cell may have several lines, but not ones that are rows which a quote has swallowed."""
    rows = (text.split(delimiter) for text in cell.splitlines()[1:])
    return cell.endswith(_END) or any(sum(c.strip().isdigit() for c in row) >= 3 for row in rows)


class Table:
    """The header and the rows under it. Errors name the file and the line."""

    def __init__(self, path: AnyPath) -> None:
        self.file = str(path)
        self._data = self._read(Path(path))
        self._encoding = _encoding_of(self._data)
        self._find_header()
        self._check_header()
        if self._line_ends - self.header_line >= MOST_BUFFERS:
            self._check_rows(
                _count_line_ends(self._data.rstrip(b"\0\t\n\r ")) + 1 - self.header_line
            )
        #: Of the rows that have been read so far.
        self.fewest_cells, self.is_ragged = len(self.header), False

    def fail(self, line: int, cause: str) -> ValueError:
        return ValueError(f"{self.file}, line {line}: {cause}")

    def chunks(self) -> Iterator[tuple[list[int], list[tuple[str, ...]]]]:
        """For some rows at a time, their lines and their cells by column."""
        rows = self._rows()
        while chunk := list(itertools.islice(rows, _CHUNK_ROWS)):
            yield [line for line, _ in chunk], list(zip(*(row for _, row in chunk), strict=True))

    def has(self, pattern: bytes) -> bool:
        """A quick look for ASCII text, in any of the encodings."""
        return re.search(pattern, self._data.replace(b"\0", b"")) is not None

    def texts_of(self, lines: Iterable[int]) -> Iterator[tuple[int, str]]:
        """Each of `lines`, which must rise, with its text."""
        numbered = enumerate(self._lines(), 1)
        for line in lines:
            yield next(entry for entry in numbered if entry[0] == line)

    def _read(self, path: Path) -> bytes:
        """In pieces, since a pipe has no size, and one call would reserve all that it may read."""
        pieces, self._line_ends = io.BytesIO(), 0
        with path.open("rb") as file:
            self._check_bytes(path.stat().st_size)
            while piece := file.read(_PIECE_BYTES):
                self._check_bytes(pieces.tell() + len(piece))
                self._line_ends += _count_line_ends(piece)
                # Room for a title, and for the blank lines at the end of an unfinished trace.
                self._check_rows(self._line_ends - 100_000)
                pieces.write(piece)
        data = pieces.getvalue()
        if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise ValueError(f"{self.file} is a workbook or an archive; save it as plain CSV")
        return data

    def _check_bytes(self, count: int) -> None:
        if count > MOST_BYTES:
            raise ValueError(f"{self.file} is larger than the limit of 2 GiB")

    def _check_rows(self, count: int) -> None:
        if count > MOST_BUFFERS:
            raise ValueError(f"{self.file} has more than the limit of {MOST_BUFFERS:,} rows")

    def _lines(self) -> Iterator[str]:
        try:
            yield from io.TextIOWrapper(io.BytesIO(self._data), self._encoding, newline="")
        except UnicodeError:
            raise ValueError(f"{self.file} is not text in UTF-8, UTF-16 or Windows-1252") from None

    def _find_header(self) -> None:
        nearest = 0, 0, [""], [""]
        filled = ((i, text) for i, text in enumerate(self._lines(), 1) if text.strip())
        first_lines = itertools.islice(filled, _SEARCHED_LINES)
        # A comment is the header only if nothing else is, as in the files that NumPy saves.
        for line, text in sorted(first_lines, key=lambda entry: entry[1].startswith("#")):
            for delimiter in ",;\t|":
                start = text[:LONGEST_HEADER]
                names = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True))
                meanings = set(map(meaning_of, names[:MOST_COLUMNS]))
                missing = [name for name in _REQUIRED if name not in meanings]
                if not missing:
                    if start != text:
                        raise self.fail(line, f"a header has at most {LONGEST_HEADER:,} characters")
                    self.header, self.header_line = [name.strip() for name in names], line
                    self.delimiter = delimiter
                    return
                if len(_REQUIRED) - len(missing) > nearest[0]:
                    nearest = len(_REQUIRED) - len(missing), line, missing, names
        if nearest[0]:
            self._refuse_later_release(nearest[3], nearest[1])
            raise self.fail(nearest[1], f"the header has no column {' or '.join(nearest[2])}")
        raise ValueError(f"{self.file} has no header with the columns id, lower, upper and size")

    def _check_header(self) -> None:
        self._refuse_later_release(self.header, self.header_line)
        if any(self.header[MOST_COLUMNS:]):
            raise self.fail(
                self.header_line, f"it has more than the limit of {MOST_COLUMNS} columns"
            )
        del self.header[MOST_COLUMNS:]  # A spreadsheet may write thousands of empty ones.

    def _refuse_later_release(self, names: list[str], line: int) -> None:
        for name in filter(is_for_later_releases, names):
            cause = f"the column {name!r:.80} shows that the file is from a later release"
            raise self.fail(line, f"{cause}; upgrade device-allocator")

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        lines = itertools.chain(itertools.islice(self._lines(), self.header_line, None), [_END])
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        width, line = len(self.header), self.header_line + 1
        try:
            for row in reader:
                end = self.header_line + reader.line_num
                if end > line and any(looks_like_open_quote(cell, self.delimiter) for cell in row):
                    raise self.fail(line, "a quote is left open")
                if len(row) == width and row[-1].strip() and not row[0].startswith("#"):
                    yield line, row
                elif not _is_filler(row):
                    if any(cell.strip() for cell in row[width:]):
                        raise self.fail(
                            line, f"it has {len(row)} cells, but the header has {width}"
                        )
                    self.fewest_cells = min(self.fewest_cells, len(row))
                    self.is_ragged |= len(row) != width
                    yield line, (row + [""] * width)[:width]
                line = end + 1
        except csv.Error as error:
            raise self.fail(line, f"{error}; is a quote left open?") from None


def _count_line_ends(data: bytes) -> int:
    return max(data.count(b"\n"), data.count(b"\r"))


def _is_filler(row: list[str]) -> bool:
    cells = [cell for cell in map(str.strip, row) if cell]
    return not cells or (cells[0].startswith("#") and (len(cells) == 1 or is_comment(cells[0])))


def _encoding_of(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in data[:2]:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        data.isascii() or data.decode()
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"
