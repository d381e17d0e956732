import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sightrank.errors import Invalid
from sightrank.tables.table import PLACE, RAW, Table
from sightrank.tables.writing import csv_writer

KINDS = {"ad_id": "id", "user_id": "text", "price": "number", "tags": "list", "click": "label"}
CELLS = [
    ["007", "NA", "1234.5", "a|b", "1"],
    ["9007199254740993", 'says "hi", twice', "-0.25", "c", "0"],
    ["NA", "café", "", "a|c", "0"],
]
ROWS = [
    ("007", "NA", 1234.5, ["a", "b"], True),
    ("9007199254740993", 'says "hi", twice', -0.25, ["c"], False),
    ("NA", "café", None, ["a", "c"], False),
]
NOON = 1_767_441_600


def saved(header=tuple(KINDS), cells=CELLS, delimiter=",", end="\n", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=end, **options).writerows([header, *cells])
    return text.getvalue()


CLEAN = saved()
HEADER, *LINES = CLEAN.splitlines(keepends=True)


@pytest.fixture
def write(tmp_path):
    def write(content, name="log.csv"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def read(location, kinds=KINDS, size=1_000):
    """The good rows, and each bad row's message without the file's name."""
    table = Table(str(location), kinds)
    rows = [tuple(row[name] for name in kinds) for b in table.read(kinds, size=size) for row in b.to_pylist()]
    assert table.bad_rows == len(table.faults())
    return rows, [fault.removeprefix(f"{location} ") for fault in table.faults()]


def column(write, kind, cells, delimiter=","):
    path = write(saved(["ad_id", "x"], [["a", cell] for cell in cells], delimiter))
    rows, faults = read(path, {"ad_id": "id", "x": kind})
    return [value for _, value in rows], faults


FORMS = {
    "clean": CLEAN,
    "semicolons": saved(delimiter=";"),
    "semicolons and decimal commas": saved(delimiter=";").replace(".", ","),
    "tabs": saved(delimiter="\t"),
    "every cell quoted": saved(quoting=csv.QUOTE_ALL),
    "a byte-order mark": "\ufeff" + CLEAN,
    "CRLF": saved(end="\r\n"),
    "CR": saved(end="\r"),
    "mixed line ends": HEADER + LINES[0].replace("\n", "\r\n") + "".join(LINES[1:]),
    "no last line end": CLEAN.rstrip(),
    "a title": "January, all ads\n\n" + CLEAN,
    "a spreadsheet's title": "January,,,,\n,,,,\n" + CLEAN,
    "Excel's separator line": "sep=;\n" + saved(delimiter=";"),
    "blank lines above the header": "\n\n" + CLEAN,
    "empty rows": HEADER + LINES[0] + "\n,,,,\n   \n,,\n" + "".join(LINES[1:]) + "\n\n",
    "headers as people write them": saved([" Ad ID", "user-id ", "PRICE", "Tags", "Click"]),
    "a trailing delimiter": CLEAN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, form):
    path = write(FORMS[form])
    assert read(path) == (ROWS, [])
    unguided = Table(str(path))
    assert all(map(unguided.has, KINDS))
    assert unguided.expected_rows() == len(ROWS)


def test_line_ends_that_change_far_into_a_file_lose_and_repeat_no_row(write):
    lines = [f"{number},x\n" for number in range(150_000)] + ["late,x\r\n", "extra,x,x\r\n", "last,x\r\n"]
    rows, faults = read(write("ad_id,x\n" + "".join(lines)), {"ad_id": "id"})
    assert [ad_id for (ad_id,) in rows] == [*map(str, range(150_000)), "late", "last"]
    assert faults == ["line 150003: it has more cells than the header"]


def test_labels_are_read_however_they_are_spelt(write):
    values, faults = column(write, "label", ["True", "yes", "1.0", " Y", "FALSE", "no", "0.0", "2", "", "-1"])
    assert values == [True] * 4 + [False] * 3
    assert [fault.partition(",")[0] for fault in faults] == [
        "line 9: x is '2'",
        "line 10: x is empty",
        "line 11: x is '-1'",
    ]


def test_times_are_iso_or_epoch_in_any_unit(write):
    cells = ["2026-01-03T12:00:00Z", "2026-01-03 12:00", "2026-01-03T14:00:00+02:00"]
    values, faults = column(write, "time", [*cells, *(NOON * 1000**n for n in range(4)), "03/01/2026 12:00"])
    assert values == [NOON] * 7
    assert faults == ["line 9: x is '03/01/2026 12:00', not an ISO time, or epoch seconds or milliseconds"]


def test_a_spreadsheets_day_number_is_not_taken_for_a_time_silently(write, capsys):
    assert column(write, "time", ["46025.5"]) == ([46025.5], [])
    assert "x is read as 46025.5 seconds after 1970" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("delimiter", "cells", "values"),
    [
        (",", ["1.234", "1e3", " 5 ", "n/a", "NaN"], [1.234, 1000, 5, None, None]),
        (";", ["1,234", "12"], [1.234, 12]),
        (";", ["1.234", "0.5"], [1.234, 0.5]),
        ("\t", ["1,234", "0,5"], [1.234, 0.5]),
        (",", ["1,5", "2"], [1.5, 2]),
    ],
)
def test_a_decimal_mark_is_the_one_that_the_column_uses(write, delimiter, cells, values):
    assert column(write, "number", cells, delimiter) == (values, [])


@pytest.mark.parametrize(
    ("delimiter", "cell", "other"),
    [
        (",", "1,234", "12"),
        (",", "1,234.5", "12"),
        (";", "1.234", "12"),
        (";", "1.234,5", "12"),
        (";", "1,234", "0.5"),
        ("\t", "25.000", "0,5"),
        (",", "$5", "12"),
        (",", "inf", "12"),
    ],
)
def test_an_ambiguous_or_dirty_number_is_a_bad_row(write, delimiter, cell, other):
    values, [fault] = column(write, "number", [cell, other], delimiter)
    assert len(values) == 1
    assert fault.startswith(f"line 2: x is '{cell}', not a number")


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["007", "NA", "2026-01-03", None], ["007", "NA", "2026-01-03", None]),
        ([9007199254740993, None, 7], ["9007199254740993", None, "7"]),
        ([7.0, None, 1e15], ["7", None, "1000000000000000"]),
    ],
)
def test_ids_survive_in_json_lines_and_parquet(write, ids, expected):
    records = [{"ad_id": "a", "user_id": value} for value in ids]
    pq.write_table(pa.Table.from_pylist(records), parquet := write("", "log.parquet"))
    for path in (parquet, write("\n".join(map(json.dumps, records)), "log.jsonl")):
        assert read(path, {"ad_id": "id", "user_id": "text"}) == ([("a", value) for value in expected], [])


def test_an_integer_column_with_a_blank_stays_as_typed_in_csv(write):
    assert column(write, "text", ["7", "", "9007199254740993"]) == (["7", None, "9007199254740993"], [])


def test_typed_formats_give_the_same_rows_as_csv(write):
    records = [dict(zip(KINDS, row, strict=True)) for row in ROWS]
    pq.write_table(pa.Table.from_pylist(records), parquet := write("", "log.parquet"))
    lines = "\r\n".join(map(json.dumps, records))
    for path in (
        parquet,
        write(lines, "log.jsonl"),
        write(json.dumps(records), "log.json"),
        write(gzip.compress(lines.encode()), "log.jsonl.gz"),
        write(gzip.compress(CLEAN.encode()), "log.csv.gz"),
    ):
        assert read(path) == (ROWS, [])
        assert Table(str(path)).expected_rows() == len(ROWS)


def test_bad_rows_are_counted_with_the_lines_that_an_editor_shows(write):
    lines = b'Title\n\nad_id,text\na,"two\nlines"\n\n,no ID\nb\nc,1,2\n  \n'
    lines += b'd,caf\xe9\ne,"a "b" c"\nf,good\n,none\n'
    rows, faults = read(write(lines), {"ad_id": "id", "text": "text"})
    assert rows == [("a", "two\nlines"), ("f", "good")]
    assert faults == [
        "line 7: ad_id is empty, not an ID of 1 to 256 characters",
        "line 8: it has fewer cells than the header",
        "line 9: it has more cells than the header",
        "line 11: it is not UTF-8; save the file as UTF-8",
        "line 12: a quote is not closed, or not doubled in a quoted cell",
        "line 14: ad_id is empty, not an ID of 1 to 256 characters",
    ]


@pytest.mark.parametrize("rows_before", [1, 30_000])
def test_a_quote_that_is_never_closed_swallows_no_rows_silently(write, rows_before):
    path = write("ad_id,text\n" + "a,x\n" * rows_before + 'b,"open\nc,x\nd,x\n')
    with pytest.raises(Invalid, match=r"quote (that )?is not closed"):
        table = Table(str(path), ["ad_id", "text"])
        list(table.read({"ad_id": "id"}))
        table.check_bad_rows(skip_bad_rows=False)


def test_a_broken_json_line_is_a_bad_row(write):
    path = write('{"ad_id": 1}\n\n{"ad_id": 2,\n{"x": 1}\n{"ad_id": 3}\n', "log.jsonl")
    assert read(path, {"ad_id": "id"}) == (
        [("1",), ("3",)],
        [
            "line 3: it is not valid JSON, or has no values",
            "line 4: ad_id is empty, not an ID of 1 to 256 characters",
        ],
    )


def test_bad_rows_stop_the_work_unless_they_may_be_skipped(write, capsys):
    table = Table(str(write("ad_id,click\n" + "a,maybe\n" * 1_500 + "b,1\n")))
    assert sum(map(len, table.read({"click": "label"}))) == 1
    with pytest.raises(Invalid, match=r"1500 bad rows: .*log.csv line 2: click is 'maybe'.*skip_bad_rows"):
        table.check_bad_rows(skip_bad_rows=False)
    table.check_bad_rows(skip_bad_rows=True)
    assert "Skipped 1500 bad rows" in capsys.readouterr().err


def test_a_folder_or_a_glob_reads_each_file_in_its_own_dialect(write, tmp_path):
    write(CLEAN, "logs/day=1/a[1].csv")
    write(saved([*KINDS][::-1], [row[::-1] for row in CELLS[:1]], "\t"), "logs/day=2/b.tsv")
    for ignored in ("logs/_SUCCESS", "logs/.partial/c.csv", "logs/notes.md"):
        write("not a table", ignored)
    assert read(tmp_path / "logs") == (ROWS + ROWS[:1], [])
    assert read(tmp_path / "logs/*/*.csv") == (ROWS, [])


def test_a_bad_row_in_a_folder_names_its_own_file(write, tmp_path):
    write(CLEAN, "logs/a.csv")
    pq.write_table(pa.table({"ad_id": ["x", None], "click": [1, 0]}), tmp_path / "logs/b.parquet")
    [fault] = read(tmp_path / "logs", {"ad_id": "id"})[1]
    assert fault.startswith(f"{tmp_path / 'logs/b.parquet'} row 2: ad_id is empty")


LONG_GZIP = gzip.compress((HEADER + "".join(f"{n},u,1,a,0\n" for n in range(200_000))).encode(), 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.csv", "", "is empty"),
        ("log.csv", "\n\n", "is empty"),
        ("log.csv", CLEAN.replace("click", "clicks"), "no column 'click'; did you mean 'clicks'"),
        ("log.csv", saved([*KINDS, "Click"], []), "two columns named 'click'"),
        ("log.csv", CLEAN.replace("ad_id", "Ad ID").replace("tags", "ad-id"), "could each be 'ad_id'"),
        ("log.csv", CLEAN.encode("utf-16"), "save it as UTF-8"),
        ("log.xlsx", "PK", "save it as CSV or Parquet"),
        ("log.parquet", CLEAN, "cannot be read"),
        ("log.jsonl", CLEAN, "each should be a JSON object"),
        ("log.csv.gz", CLEAN, "Not a gzipped file"),
        ("log.csv.gz", gzip.compress(CLEAN.encode())[:-12], "ended before"),
        ("log.csv.gz", LONG_GZIP[:-2_000], "end of GZIP"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(write, name, content, message):
    with pytest.raises(Invalid, match=f"{name}.*{message}"):
        read(write(content, name))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(Invalid, match=r"absent\.csv: no such file"):
        Table(str(tmp_path / "absent.csv"))


def test_raw_cells_come_as_typed_beside_their_values(write):
    table = Table(str(write("Ad ID;price\n 007;1,50\n")))
    [batch] = table.read({"ad_id": "id", "price": "number"}, raw=table.columns)
    assert batch.drop_columns([PLACE]).to_pylist() == [
        {"ad_id": "007", "price": 1.5, f"{RAW}Ad ID": " 007", f"{RAW}price": "1,50"}
    ]


def exported(path, texts):
    with csv_writer(path, ["ad_id", "text"]) as append:
        append([pa.array(["a"] * len(texts)), pa.array(texts)])
    return path


def test_exported_text_cannot_become_a_formula_but_numbers_stay_numbers(tmp_path):
    texts = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", "'=1", "-3.5", "+1", "'tis", "plain"]
    with exported(tmp_path / "out.csv", texts).open(newline="") as file:
        cells = [row["text"] for row in csv.DictReader(file)]
    assert cells == ["'" + text for text in texts[:6]] + texts[6:]


@settings(max_examples=10)
@given(st.lists(st.text("='+-@\t\r\n\",;|1.aé ", min_size=1, max_size=6), min_size=25, max_size=60))
def test_exported_text_reads_back_unchanged(tmp_path_factory, texts):
    path = exported(tmp_path_factory.getbasetemp() / "round-trip.csv", texts)
    assert read(path, {"ad_id": "id", "text": "text"}) == ([("a", text) for text in texts], [])
