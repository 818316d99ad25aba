import csv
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_byte_order_marks_line_ends_and_delimiters(read, encoding, newline, delimiter):
    text = PLAIN.replace("\n", newline).replace(",", delimiter)
    assert contents(read(text, encoding)) == contents(read(PLAIN))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_the_encodings_that_spreadsheets_save(read, encoding):
    assert contents(read(PLAIN, encoding)) == contents(read(PLAIN))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("lower,upper,size\n0,1,\x81\n", "is not text in UTF-8"),
        ("\xef\xbb\xbfid,lower,upper,size\n\xe9,0,1,8\n", "is not text in UTF-8"),
        *((start + PLAIN, "save it as plain CSV") for start in ("PK\3\4", "\x1f\x8b")),
    ],
)
def test_a_file_that_is_not_text_is_refused(read, data, cause):
    with pytest.raises(ValueError, match=cause):
        read(data, "latin-1")


@pytest.mark.parametrize(
    "text",
    [
        'Size (bytes), UPPER ,"Buffer ID",Begin\n1024, 3 , "conv 1",0\n2048000,5,relu é ,2',
        "Lifetimes; by size, 2026\n\nsep=,\n"
        + PLAIN.replace("\nrelu", "\n\n,,,\n# a note\nrelu")
        + " \n",
        PLAIN.replace("\n", ",,\n"),
        "# columns: id, lower, upper, size\n" + PLAIN + "# saved on May 3, 2026\n# a, b, c, d",
        "# " + PLAIN,
        "batch,32,128,768\n\n" + PLAIN,
        "Exported,14/10/2026,12:30,3 buffers\n" + PLAIN,
        "run,2026,10,14\n" + PLAIN,
        PLAIN + "# layers 1, 2, 3\n",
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


def with_text(name="c", columns=None):
    return planning.Lifetimes([0, 0, 0], [1, 1, 2], [8, 8, 16], ["a", "b", name], columns=columns)


@pytest.mark.parametrize(
    "lifetimes",
    [
        *map(with_text, ["", "a ", "'=a\t", "# a ", "Total", "a\n1,2,3", "\udc80", "x" * 131_073]),
        *(with_text(columns={name: "xyz"}) for name in (" a", "a\nb", "\udc80", "x" * 100_000)),
        with_text(columns={"note": ["", "", "x\nb,2,5,8"]}),
        with_text(columns={f"c{number}": "xyz" for number in range(253)}),
    ],
)
def test_what_could_not_be_read_back_is_not_written(tmp_path, lifetimes):
    with pytest.raises(ValueError, match="would not be read back"):
        planning.write_csv(tmp_path / "t.csv", lifetimes)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("cell", ["007", "012.0", "a\rb", "a\n# end", "# 3", "-007"])
def test_awkward_text_is_read_back(tmp_path, cell):
    lifetimes = with_text(columns={"note": [cell] * 3})
    planning.write_csv(tmp_path / "t.csv", lifetimes)
    assert contents(planning.read_csv(tmp_path / "t.csv")) == contents(lifetimes)


@pytest.mark.parametrize(
    "text", ["=1+1", "+A1", "-A1", "@A1", "\t=A1", "\r=A1", '=A("x", 1) ', "'=A1", "''+A1", "'a"]
)
def test_no_text_is_written_as_a_formula_and_all_is_read_back(tmp_path, text):
    lifetimes = planning.Lifetimes(
        [-9, 0],
        [9, 9],
        [8, 8],
        [text, "b"],
        alias={"b": text},
        gaps={0: [(-5, -3)]},
        columns={text.replace("\r", ""): [text, "-1"]},
    )
    planning.write_csv(tmp_path / "t.csv", lifetimes)
    with (tmp_path / "t.csv").open(newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert [cell for cell in cells if cell.startswith(tuple("=+-@\t\r"))] == ["-9", "-1"]
    assert contents(planning.read_csv(tmp_path / "t.csv")) == contents(lifetimes)


@pytest.mark.parametrize("label", ["# 3", "##3", "-5", "-007"])
def test_an_id_or_a_site_stays_text(tmp_path, label):
    lifetimes = with_text(label, {"site": [label] * 3})
    planning.write_csv(tmp_path / "t.csv", lifetimes)
    assert (tmp_path / "t.csv").read_text().endswith(f"'{label}\t,0,2,16,'{label}\t\n")
    assert contents(planning.read_csv(tmp_path / "t.csv")) == contents(lifetimes)


@pytest.mark.parametrize("cell", ["a;=1+1", "a\t=1+1", "500"])
def test_text_that_could_be_split_or_joined_is_quoted(tmp_path, cell):
    lifetimes = with_text(columns={"note": ["", "", cell]})
    planning.write_csv(tmp_path / "t.csv", lifetimes)
    assert f'"{cell}"' in (tmp_path / "t.csv").read_text()
    assert contents(planning.read_csv(tmp_path / "t.csv")) == contents(lifetimes)


def test_text_that_was_stored_without_escaping_keeps_its_apostrophe(read):
    lifetimes = read("id,lower,upper,size,'=c\n=a,0,1,8,'-x\n'=a,0,1,8,'@y \n'\t=a,0,1,8,\n")
    assert lifetimes.ids == ("=a", "'=a", "'\t=a")
    assert lifetimes.columns == {"'=c": ("'-x", "'@y", "")}


@pytest.mark.parametrize(
    ("extra", "row"),
    [
        ("alignment", "a,0,3,1,024"),
        ("note", "a,0,3,4,096.0"),
        ("", "a,0,3,4,096"),
        ("note", "a,0,1,000,8"),
        ("note", "a,0,3,1,500,"),
        ("alignment,offset", '"a,b",0,3,1,048,576'),
        ("offset,note", "a,0,3,8,8,064"),
    ],
)
def test_an_unquoted_number_does_not_spill_into_an_optional_column(read, extra, row):
    with pytest.raises(ValueError, match=r"line 2: \w+ \('\d,\d{3}(\.0)?'\) may be one number"):
        read(f"id,lower,upper,size,{extra}\n{row}\n")


@pytest.mark.parametrize(
    ("row", "other", "outcome"),
    [
        ("x,0,1,2.000", "y,0,1,1024.000", 2),
        ("x,0,1,2.000", "y,0.000,1,8", 2),
        ("x,0,1,2.000", "y,0,1,8", "is ambiguous"),
        ("x,0,1,2.000", "y,0.000,1,1.048.576", "is ambiguous"),
        ("x,0,1,2.000", 'y,0,1,"1024,000"', "is ambiguous"),
        ('x,0,1,"2,000"', "y,0,1,1024.000", 2000),
        ('x,0,1,"2,000"', 'y,0,1,"1024,000"', "is ambiguous"),
        ('x,0,1,"2,000"', 'y,"0,000",1,8', "is ambiguous"),
        ("x,0,1,2_000", "y,0,1,4KiB", 2000),
        ("x,0,1,1,500", "y,0,1,8,64", "may be one number"),
        ("x,0,1,500,8", "y,0,1,8,64", "may be one number"),
        ("x,5,100,4096,64", "y,0,1,8", 4096),
        ("x,0,10,256,", "y,0,1,8", 256),
        ("# 3,0,1,512", "y,0,1,8", "may begin a comment or a row"),
        ("## 3,0,1,", "y,0,1,8", "may begin a comment or a row"),
        ("Total:,0,301,2408", "y,0,1,8", "this is a total"),
    ],
)
@pytest.mark.parametrize("is_first", [True, False])
def test_the_order_of_the_rows_changes_nothing(read, row, other, outcome, is_first):
    rows = [row, *(f"b{i},0,1,8" for i in range(300)), other][:: 1 if is_first else -1]
    text = "\n".join(["id,lower,upper,size,alignment", *rows])
    if isinstance(outcome, int):
        assert read(text).size[rows.index(row)] == outcome
    else:
        with pytest.raises(ValueError, match=f"line {rows.index(row) + 2}: .*{outcome}"):
            read(text)


@pytest.mark.parametrize(
    ("extra", "rest"),
    [
        ("offset", "\nb,1,4,128,0"),
        ("alignment", "\nb,1,4,128,64"),
        ("note", "\nb,1,4,128,weights\nc,5,100,8,x"),
        ("hint", ",\nb,1,4,128,256\nc,1,4,8,7"),
    ],
)
def test_an_optional_last_cell_may_be_left_out(read, extra, rest):
    assert read(f"id,lower,upper,size,{extra}\na,0,3,16{rest}\n").size[1] == 128


@pytest.mark.parametrize(
    ("extra", "rows"),
    [("", "b,1,4,1,500"), ("", "b,0,1,500,16"), ("note", "b,1,4,1,500\nc,1,4,8,hello")],
)
def test_a_split_number_is_found_among_rows_that_end_in_a_comma(read, extra, rows):
    with pytest.raises(ValueError, match=r"line 3: \w+ \('1,500'\) may be one number"):
        read(f"id,lower,upper,size,{extra}\na,0,3,16,\n{rows}\n")


def test_a_split_number_is_found_after_a_cell_of_several_lines(read):
    with pytest.raises(ValueError, match=r"line 3: size .* may be one number"):
        read('note,lower,upper,size,alignment\nx,0,1,8,\n"a\n""b"",c",0,1,1,024\n')


@pytest.mark.parametrize(
    "text",
    [
        "lower,upper,size,alignment\n0,3,16,128\n0,3,8,\n",
        "lower,upper,size,alignment\n0,3,16, 128\n5,100,256\n",
        "lower,upper,size,id\n0,3,16,001\n",
        "id,lower,upper,size,alias\nb,0,3,16,007\n007,0,3,512,\n",
        "lower,upper,size,layer\n0,3,16,001\n0,3,4096,002\n",
        'lower,upper,size,layer\n0,3,16,"001"\n',
    ],
)
def test_two_numbers_side_by_side_are_two(read, text):
    assert read(text).size[0] == 16


@pytest.mark.parametrize("header", ["lower,upper,size, Allocator:unit", "lower,upper,allocator:x"])
def test_a_file_from_a_later_release_is_not_guessed_at(read, header):
    with pytest.raises(ValueError, match=r"line 2: .* later release; upgrade device-allocator"):
        read(f"allocator: a title\n{header}\n0,1,8\n")
    with pytest.raises(ValueError, match="cannot be the name"):
        with_text(columns={header.split(",")[-1]: "xyz"})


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
    lifetimes = read('Note;id;lower;upper;size;Note\n"a,""b""\nc";#1;0;1;8;x\n')
    planning.write_csv(tmp_path / "out.csv", lifetimes, [0])
    expected = 'id,lower,upper,size,offset,fixed,Note,Note_\n#1,0,1,8,0,0,"a,""b""\nc",x\n'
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
        ("", "a,0,1,10.5", r"line 2: size \('10.5'\) is not a whole number"),
        ("", "a,0,1,2.000", "line 2: size .* is ambiguous"),
        ("", "a,0,1,1.23457E+11", "line 2: size .* rounded by a spreadsheet"),
        ("", "a,0,1,1.05E+06", "line 2: size .* rounded by a spreadsheet"),
        ("", "a,0,1,0.1KiB", "line 2: size .* not a whole number of bytes"),
        ("", f"a,0,1,1.{1:030}KiB", "line 2: size .* not a whole number of bytes"),
        ("", "a,0,1,4 096KiB", "line 2: size .* not a whole number of bytes"),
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


@pytest.mark.parametrize("number", ["4096", "4_096", "4.096e3", "4\u066096", "4096.0 "])
def test_all_of_the_number_before_a_unit_is_read(read, number):
    assert read(f"lower,upper,size\n0,1,{number}KiB\n").size[0] == 4 << 20


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no header"),
        ("id,lower,upper,size (KB)\n", "line 1: the header has no column size"),
        ("a,0,1,8\nid,lower,upper,size\nb,0,1,8\n", "line 1: this row is above the header"),
    ],
)
def test_what_is_not_our_table_is_named(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)


@pytest.mark.parametrize("name", ["align", "Alignement", "gap", "fixed_offset"])
def test_a_misspelt_constraint_is_not_silently_ignored(read, name):
    with pytest.warns(RuntimeWarning, match=f"'{name}' is not a constraint"):
        read(f"id,lower,upper,size,{name}\na,0,1,8,4\n")


@pytest.mark.parametrize("end", ["", "\r\n", "\r\n" * 9])
def test_the_limit_on_rows_leaves_out_the_title_and_the_blank_end(read, monkeypatch, end):
    monkeypatch.setattr("allocator.planning._table.MOST_BUFFERS", 3)
    assert len(read("title\r\nlower,upper,size" + "\r\n0,1,8" * 3 + end)) == 3
    with pytest.raises(ValueError, match="limit of 3 rows"):
        read("lower,upper,size" + "\r\n0,1,8" * 4 + end)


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
