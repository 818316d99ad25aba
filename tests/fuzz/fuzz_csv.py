"""The CSV format. Each input is a file to read, and also text to write in a file's cells."""

import contextlib
import re
import warnings
from fractions import Fraction

from allocator import planning

import fuzz_sizes

SEEDS = [
    b"id,lower,upper,size\na,0,3,1024\nb,2,5,8\n",
    b"id,lower,upper,size,alignment,gaps,alias,alias_offset,offset,fixed\n"
    b"a,0,9,4KiB,64,3-6 7-8@0:4,,,0,yes\nb,7,9,16,,,a,32,,\n",
    b'Title\n\nBuffer;Start;End;Size (bytes);Note\r\n# a\r\n1;0;2;1.024,00;"x\ny"\r\n',
    b'lower,upper,size,site\n0x0,1e3,"1,024",a.py:1 in f\nTotal,,,\n',
    "lower\tupper\tsize\n0\t1\t2.000\n0.000\t1\t1 024\n".encode("utf-8-sig"),
    b"name\0note\0cell",
    b"=a\0-b\0'@c\t",
    b"007\0a;b\0x\r1,2",
    b"id,lower,upper,size,alignment\na,0,3,1,500\nb,0,3,8\nsum,1,2,1,024\n",
    b"1,048.0",
    b"4_096.5 KiB",
]
WORDS = [
    *["id", "buffer", "lower", "start", "upper", "end", "size"],
    *["alignment", "gaps", "alias", "alias_offset", "offset", "fixed"],
    *["allocator:", "Total", "KiB", "0x", "E+", ".000", ",024", "@0:4", "-1", "# ", '""', "\r\n"],
    *[str(2**63 - 1), str(2**62), "\N{MINUS SIGN}", "\N{NO-BREAK SPACE}", "\ufeff", "\u0663"],
]
PLAIN_ROW = r"([a-z]+),(\d{1,9}),(\d{1,9}),(\d{1,9})\n"


def contents(lifetimes):
    names = "lower", "upper", "size", "alignment", "fixed", "alias", "alias_offset", "gaps"
    numbers = [getattr(lifetimes, name).tolist() for name in names]
    return lifetimes.ids, dict(lifetimes.columns), numbers


def fresh(path):
    """Some file systems wait for the disk when a file is written over."""
    path.unlink(missing_ok=True)
    return path


def check(data, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s)allocator: .* is not a constraint")
        check_as_file(data, folder / "in.csv")
        check_as_cells(data.decode(errors="surrogateescape"), folder / "out.csv")
        check_as_size(data.decode(errors="replace"), folder / "size.csv")


def check_as_file(data, path):
    fresh(path).write_bytes(data)
    rows = plain_rows(data.decode("ascii", "replace"))
    try:
        lifetimes = planning.read_csv(path)
    except ValueError as error:
        assert type(error) is ValueError
        assert str(error).startswith(str(path))
        assert rows is None or "this is a total" in str(error)
        return
    found = zip(lifetimes.ids, lifetimes.lower, lifetimes.upper, lifetimes.size, strict=True)
    assert rows in (None, list(found))
    check_round_trip(lifetimes, path)


def plain_rows(text):
    """The rows of a valid file in the plainest spelling; None for any other."""
    if not re.fullmatch(f"id,lower,upper,size\n({PLAIN_ROW})*", text):
        return None
    rows = [(name, *map(int, numbers)) for name, *numbers in re.findall(PLAIN_ROW, text)]
    is_valid = len({row[0] for row in rows}) == len(rows) and all(r[1] < r[2] for r in rows)
    return rows if is_valid else None


def check_as_cells(text, path):
    if len(parts := text.split("\0")) != 3:
        return
    name, column, cell = parts
    try:
        lifetimes = planning.Lifetimes(
            [0, 1], [2, 3], [8, 8], [name, "b"], alias=[None, 0], columns={column: [cell, "x"]}
        )
    except ValueError:
        return
    check_round_trip(lifetimes, path)


def check_as_size(text, path):
    """A number may be refused, but must never be read as what nobody could mean by it."""
    if len(text) > 30 or re.search(r'["\r\n]', text):
        return
    for cell in (f'"{text}"', text):
        fresh(path).write_text(f"lower,upper,size,note\n0,1,{cell}\n", "utf-8")
        try:
            lifetimes = planning.read_csv(path)
        except ValueError:
            assert not re.fullmatch("[0-9]{1,18}", text)
            continue
        if cell == text and "," in text:
            assert not re.fullmatch("[1-9][0-9]{0,2},0[0-9]{2}", text)
        else:
            assert lifetimes.size[0] in set(meanings(text.strip().replace("\N{MINUS SIGN}", "-")))


def meanings(text):
    yield fuzz_sizes.expected(text)
    with contextlib.suppress(ValueError):
        yield int(text, 16) if text[:2] in ("0x", "0X") else None
    for point in ".,":
        whole, _, fraction = text.partition(point)
        if re.fullmatch(r"[-+]?\d{1,3}(\W\d{3})+", whole):
            whole = re.sub(r"(?<=\d)\W", "", whole)
        with contextlib.suppress(ValueError):
            yield Fraction(f"{whole}.{fraction}" if fraction else whole)


def as_read_back(cell):
    """Text is trimmed, unless it is escaped because it begins as a formula does."""
    return cell if cell.startswith(tuple("=+-@\t\r")) else cell.strip()


def check_round_trip(lifetimes, path):
    try:
        planning.write_csv(fresh(path), lifetimes)
    except ValueError as error:
        assert "would not be read back" in str(error)
        return
    ids, columns, numbers = contents(lifetimes)
    trimmed = {name: tuple(map(as_read_back, cells)) for name, cells in columns.items()}
    trimmed = {name: cells for name, cells in trimmed.items() if name.strip("_") or any(cells)}
    assert contents(planning.read_csv(path)) == (ids, trimmed, numbers)
