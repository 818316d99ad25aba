import errno
import os

import numpy as np
import pytest
from problems import constrained, solved

from allocator import planning

PLAIN = "id,lower,upper,size\nconv 1,0,3,1024\nrelu é,2,5,2048000\n"


@pytest.fixture
def read(tmp_path):
    def save_and_read(text, encoding="utf-8"):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        return planning.read_csv(tmp_path / "t.csv")

    return save_and_read


def contents(lifetimes):
    names = "lower", "upper", "size", "alignment", "fixed", "alias", "alias_offset", "gaps"
    return (
        lifetimes.ids,
        dict(lifetimes.columns),
        [getattr(lifetimes, name).tolist() for name in names],
    )


@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_encodings_line_ends_and_delimiters(read, encoding, newline, delimiter):
    text = PLAIN.replace("\n", newline).replace(",", delimiter)
    assert contents(read(text, encoding)) == contents(read(PLAIN))


@pytest.mark.parametrize(
    "text",
    [
        'Size (bytes), UPPER ,"Buffer ID",Begin\n1024, 3 , "conv 1",0\n2048000,5,relu é ,2',
        "Lifetimes; by size, 2026\n\nsep=,\n"
        + PLAIN.replace("\nrelu", "\n\n,,,\n# a note\nrelu")
        + " \n",
        PLAIN.replace("\n", ",,\n"),
        "# columns: id, lower, upper, size\n" + PLAIN + "# old,0,2,8\n# a, b, c, d",
        "# " + PLAIN,
        "buffer,start,end,size\nconv 1,0,2,1024\nrelu é,2,4,2048000\n",
        PLAIN.replace("1024", "1024.0").replace("2048000", "2.048e6").replace(",3,", ",+3,"),
        PLAIN.replace("1024", '"1,024"').replace("2048000", "2 048 000"),
        PLAIN.replace(",", ";").replace("1024", "1024,00").replace("2048000", "2.048.000"),
        PLAIN.replace("1024", "1024.000").replace(",3,", ",3.000,"),
        PLAIN.replace("1024", "0x400").replace("2048000", "2000 KiB"),
    ],
)
def test_other_ways_to_write_the_same_table(read, text):
    assert contents(read(text)) == contents(read(PLAIN))


def test_an_id_may_begin_with_a_hash(read):
    assert read("id,lower,upper,size,note\n#1,0.0,2.0,8.0,\n").ids == ("#1",)


@pytest.mark.parametrize("name", ["", "a ", "a\rb", "# a"])
def test_an_id_that_could_not_be_read_back_is_not_written(tmp_path, name):
    with pytest.raises(ValueError, match="would not be read back"):
        planning.write_csv(tmp_path / "t.csv", planning.Lifetimes([0], [1], [8], [name]))


def test_minimallocs_columns(read):
    lifetimes = read(
        "buffer_id,begin,end,size,alignment,hint,gaps,offset\n"
        "a,0,9,100,4,7,2-3 6-7@10:20,\n"
        "b,0,9,50,,,,400\n"
    )
    assert (lifetimes.upper.tolist(), lifetimes.alignment.tolist()) == ([10, 10], [4, 1])
    assert lifetimes.gaps.tolist() == [[0, 2, 4, 0, 0], [0, 6, 8, 10, 20]]
    assert (lifetimes.fixed.tolist(), lifetimes.columns) == ([-1, 400], {"hint": ("7", "")})


def test_a_problem_and_its_plan_read_back_whole_and_can_be_planned_again(tmp_path):
    lifetimes, path = constrained(300, 0), tmp_path / "t.csv"
    plan = solved(lifetimes, effort=0.05)
    for offsets in (None, plan.offsets):
        planning.write_csv(path, lifetimes, offsets)
        assert contents(planning.read_csv(path)) == contents(lifetimes)
    assert np.array_equal(planning.read_plan(path)[1], plan.offsets)


def test_extra_columns_are_kept(read, tmp_path):
    lifetimes = read('Note;id;lower;upper;size;Note\n"a,""b""\nc";#1;0;1;8;=1+1\n')
    planning.write_csv(tmp_path / "out.csv", lifetimes, [0])
    expected = 'id,lower,upper,size,offset,fixed,Note,Note_\n#1,0,1,8,0,0,"a,""b""\nc",=1+1\n'
    assert (tmp_path / "out.csv").read_text() == expected


@pytest.mark.parametrize(
    ("extra", "rows", "cause"),
    [
        ("", "a,0,1,8\n\nb,7,3,8", r"line 4: upper \(3\) must be greater than lower \(7\)"),
        ("", "a,0,1,8\na,0,1,8", "line 3: duplicate id: line 2 has 'a' too"),
        ("", ",0,1,8", "line 2: id is missing"),
        ("", "a,0,1,8\nb,1,2,4\nTotal,1,3,12", "line 4: this is a total"),
        ("", "a,0,1", "line 2: size is missing"),
        ("", "a,0,1,8,9", "line 2: it has 5 cells, but the header has 4"),
        ("", "a,0,1,10.5", r"line 2: size \('10.5'\) is a fraction of a byte"),
        ("", "a,0,1,2.000", "line 2: size .* is ambiguous"),
        ("", "a,0,1,1.23457E+11", "line 2: size .* rounded by a spreadsheet"),
        ("", "a,0,1,1.05E+06", "line 2: size .* rounded by a spreadsheet"),
        ("", "a,0,1,0.1KiB", "line 2: size .* not a whole number of bytes"),
        (",time", "a,0,1,4.000,0.000", "line 2: size .* is ambiguous"),
        (",note", 'a,0,1,8,"x\nb,0,2.0,4KiB,y', "line 2: a quote is left open"),
        ("", "a,0,1,1e999", "line 2: size .* 64 bits"),
        ("", "a,0,soon,8", r"line 2: upper \('soon'\) is not a number"),
        ("", f"a,0,1,{2**62}\nb,0,1,{2**62}", r"line 3: .* reaches 2\^63"),
        (",note", 'a,0,1,8,"x\nb,0,1,8,y', "line 2: a quote is left open"),
        (",end", "a,0,1,8,0", "line 1: the columns 'upper' and 'end' both give upper"),
        (",offset", "a,0,2,8,0\nb,1,2,8,4", "clash: buffers 'b' on line 3 .* 'a' on line 2"),
        (",offset", "a,0,2,8,-1", "line 2: offset cannot be negative"),
        (",offset,fixed", "a,0,2,8,,yes", "line 2: it is fixed, but has no offset"),
        (",fixed", "a,0,2,8,4096", "line 2: fixed .* is not 1 or 0"),
        (",fixed", "a,0,2,8,0", "line 1: fixed needs the column offset"),
        (",gaps", "a,0,9,8,1..2", "line 2: gaps .* is not a list of lo-hi"),
        (",alias", "a,0,9,8,z", "line 2: alias 'z' is not the id of a buffer"),
    ],
)
def test_what_is_wrong_gets_the_file_line_and_cause(read, extra, rows, cause):
    with pytest.raises(ValueError, match=rf"t\.csv[,:] .*{cause}"):
        read(f"id,lower,upper,size{extra}\n{rows}\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no header"),
        ("id,lower,upper,size (KB)\n", "line 1: the header has no column size"),
        ("PK\3\4", "workbook"),
    ],
)
def test_what_is_not_our_table_is_named(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)


@pytest.mark.parametrize("name", ["align", "Alignement", "gap", "fixed_offset"])
def test_a_misspelt_constraint_is_not_silently_ignored(read, name):
    with pytest.warns(RuntimeWarning, match=f"'{name}' is not a constraint"):
        read(f"id,lower,upper,size,{name}\na,0,1,8,4\n")


def test_files_past_the_limits_are_refused_unread(read, tmp_path):
    with pytest.raises(ValueError, match="limit of 10,000,000 rows"):
        read("lower,upper,size\n" + "?\n" * 10_200_000)
    os.truncate(tmp_path / "t.csv", 3 << 30)
    with pytest.raises(ValueError, match="limit of 2 GiB"):
        planning.read_csv(tmp_path / "t.csv")


def test_a_failed_write_leaves_the_old_file(read, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    lifetimes = read(PLAIN)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        planning.write_csv(tmp_path / "t.csv", lifetimes, [0, 1024])
    assert [path.read_text() for path in tmp_path.iterdir()] == [PLAIN]


def test_replacing_keeps_links_and_permissions(read, tmp_path):
    lifetimes = read(PLAIN)
    (tmp_path / "t.csv").chmod(0o640)
    (tmp_path / "link.csv").symlink_to("t.csv")
    planning.write_csv(tmp_path / "link.csv", lifetimes, [0, 1024])
    assert "offset" in (tmp_path / "t.csv").read_text()
    assert (tmp_path / "t.csv").stat().st_mode & 0o777 == 0o640
