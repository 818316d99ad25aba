"""Finds the table in a CSV file, however a person or a spreadsheet has saved it."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from allocator._files import AnyPath
from allocator.planning._native import MOST_BUFFERS

MOST_BYTES = 2 << 30
_SEARCHED_LINES = 100
#: So few that the rows die young, and the garbage collector has no reason to run.
_CHUNK_ROWS = 128
#: A last line of our own, which shows whether a quote was left open.
_END = "# the end of the file"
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


class Table:
    """The header and the rows under it. Errors name the file and the line."""

    def __init__(self, path: AnyPath) -> None:
        self.file = str(path)
        self._data = self._read(Path(path))
        self._encoding = _encoding_of(self._data)
        self._find_header()

    def fail(self, line: int, cause: str) -> ValueError:
        return ValueError(f"{self.file}, line {line}: {cause}")

    def chunks(self) -> Iterator[tuple[list[int], list[tuple[str, ...]]]]:
        """For some rows at a time, their lines and their cells by column."""
        rows = self._rows()
        while chunk := list(itertools.islice(rows, _CHUNK_ROWS)):
            yield [line for line, _ in chunk], list(zip(*(row for _, row in chunk), strict=True))

    def _read(self, path: Path) -> bytes:
        with path.open("rb") as file:
            data = b"" if path.stat().st_size > MOST_BYTES else file.read(MOST_BYTES + 1)
        if max(len(data), path.stat().st_size) > MOST_BYTES:
            raise ValueError(f"{self.file} is larger than the limit of 2 GiB")
        # Room for a title, and for the blank lines at the end of an unfinished trace.
        if max(data.count(b"\n"), data.count(b"\r")) > MOST_BUFFERS + 100_000:
            raise ValueError(f"{self.file} has more than the limit of {MOST_BUFFERS:,} rows")
        if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise ValueError(f"{self.file} is a workbook or an archive; save it as plain CSV")
        return data

    def _lines(self) -> Iterator[str]:
        try:
            yield from io.TextIOWrapper(io.BytesIO(self._data), self._encoding, newline="")
        except UnicodeError:
            raise ValueError(f"{self.file} is not text in UTF-8, UTF-16 or Windows-1252") from None

    def _find_header(self) -> None:
        nearest = 0, 0, [""]
        filled = ((i, text) for i, text in enumerate(self._lines(), 1) if text.strip())
        first_lines = itertools.islice(filled, _SEARCHED_LINES)
        # A comment is the header only if nothing else is, as in the files that NumPy saves.
        for line, text in sorted(first_lines, key=lambda entry: entry[1].startswith("#")):
            for delimiter in ",;\t|":
                names = next(
                    csv.reader([text[:100_000]], delimiter=delimiter, skipinitialspace=True)
                )
                missing = [name for name in _REQUIRED if name not in map(meaning_of, names)]
                if not missing:
                    self.header, self.header_line = [name.strip() for name in names], line
                    self.delimiter = delimiter
                    return
                if len(_REQUIRED) - len(missing) > nearest[0]:
                    nearest = len(_REQUIRED) - len(missing), line, missing
        if nearest[0]:
            raise self.fail(nearest[1], f"the header has no column {' or '.join(nearest[2])}")
        raise ValueError(f"{self.file} has no header with the columns id, lower, upper and size")

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        lines = itertools.chain(itertools.islice(self._lines(), self.header_line, None), [_END])
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        width, line = len(self.header), self.header_line + 1
        try:
            for row in reader:
                end = self.header_line + reader.line_num
                if end > line:
                    self._check_quotes(row, line)
                if len(row) == width and row[-1].strip() and not row[0].startswith("#"):
                    yield line, row
                elif not _is_filler(row):
                    if any(cell.strip() for cell in row[width:]):
                        raise self.fail(
                            line, f"it has {len(row)} cells, but the header has {width}"
                        )
                    yield line, (row + [""] * width)[:width]
                line = end + 1
        except csv.Error as error:
            raise self.fail(line, f"{error}; is a quote left open?") from None

    def _check_quotes(self, row: list[str], line: int) -> None:
        """A cell may have several lines, but not ones that are rows which a quote has swallowed."""
        for cell in row:
            if cell.endswith(_END):
                raise self.fail(line, "a quote is left open")
            for text in cell.splitlines()[1:]:
                if sum(part.strip().isdigit() for part in text.split(self.delimiter)) >= 3:
                    raise self.fail(line, "a quote is left open")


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
