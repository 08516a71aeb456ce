import pytest

from autorisk import InputError
from autorisk.config import FileConfig, load_config
from autorisk.io.readers.file_set import FileSetReader
from autorisk.io.readers.table import TableReader
from tests.fixtures.builders import make_source_config, read_source_events
from tests.io.helpers import (
    CLEAN_CSV,
    CLEAN_EVENTS,
    FIELDS,
    STATEMENT_COLUMNS,
    STATEMENT_CSV,
    STATEMENT_ROWS,
    get_field_values,
    read_csv_values,
    read_rows,
)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", ";").replace(".5", ",5"),
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r\n", 1),
        CLEAN_CSV.replace("\n", "\n\n,,,\n"),
        CLEAN_CSV.replace("\n", "\n  \n") + " ",
        "Statement, March\n\n" + CLEAN_CSV,
        CLEAN_CSV.replace(",amount", ", Amount"),
        CLEAN_CSV.replace("2024-03-04", "04/03/2024").replace("2024-04-25", "25/04/2024"),
        CLEAN_CSV.replace("1234.5", '"$1,234.50"').replace("-12.5", "(12.50)"),
    ],
)
def test_read_csv_accepts_dialect(write_file, text):
    assert read_source_events(write_file(text), FIELDS, time="time") == CLEAN_EVENTS


@pytest.mark.parametrize("encoding", ["gb18030", "windows-1252", "utf-16"])
def test_read_csv_requires_declared_encoding(write_file, encoding):
    path = write_file(CLEAN_CSV.encode(encoding))
    assert read_source_events(path, FIELDS, time="time", encoding=encoding) == CLEAN_EVENTS
    with pytest.raises(InputError, match="set `encoding`"):
        read_source_events(path, FIELDS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN_CSV + "8,2024-01-01,a,1,extra\n", "line 4 has 5 values and the header has 4"),
        (CLEAN_CSV + '8,2024-01-01,a,"1\n9,2024-01-01,a,1\n', "line 4 has a stray or unclosed quote"),
        (CLEAN_CSV + "\n,2024-01-01,a,1\n", r"e.csv: row 3 \(line 5\): column 'user' is empty"),
        (CLEAN_CSV + "8,,a,1\n", "row 3.*'time' is empty"),
        (CLEAN_CSV + "8,soon,a,1\n", "row 3.*'time' has 'soon'"),
        (CLEAN_CSV + "8,2024-02-30,a,1\n", "row 3.*'2024-02-30'"),
        (CLEAN_CSV + "8,2024-01-01T00:00Z,a,1\n", "set `timezone`"),
        (CLEAN_CSV + "8,2024-01-01,a,lots\n", "row 3.*'amount' has 'lots'"),
        (CLEAN_CSV + "8,2024-01-01,a,inf\n", "row 3.*infinite"),
        (CLEAN_CSV + "1.23457E+18,2024-01-01,a,1\n", "lost digits"),
        (CLEAN_CSV.replace("amount", "amt"), "no column 'amount'.*did you mean 'amt'"),
        ("user,time,kind,amount, amount\n1,2024-01-01,a,1,2\n", "both match"),
        ('user\ttime\tkind\tamount\n1\t2024-01-01\t"a\t1\n2\t2024-01-01\tb"\t2\n', "line 2 opens a quote"),
        ("user,time,kind,amount\n", "has no events"),
        (CLEAN_CSV + CLEAN_CSV, r"row 3 \(line 4\) repeats the header"),
        ("", "e.csv: is empty"),
        (CLEAN_CSV + "8,2024-01-0", "line 4 has 2 values and the header has 4"),
    ],
)
def test_read_csv_reports_error_location(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read_source_events(write_file(text), FIELDS, time="time")


def test_read_csv_preserves_text(write_file):
    strings = ["'tis", "# note", "Shop #12", "dogs'", "None", "two\nlines", "[Bank] hello [1]"]
    assert read_csv_values(write_file, strings, "text") == strings
    assert read_csv_values(write_file, ["\\N", "NULL", "", "NA"], "category") == [None, None, None, "NA"]
    events = read_source_events(write_file('user\tkind\n1\t"a\n2\tb"\n'), {"kind": "text"}, quoted=False)
    assert get_field_values(events, "kind") == ['"a', 'b"']


@pytest.mark.parametrize(
    ("footer", "line_count"),
    [
        ("Kontostand,2024-04-10,812\n", 1),
        ("Kontostand,2024-04-10,812,\n", 1),
        ("\nTotal,,,-15.5\n-----\nPrinted on 1 May 2024,,,\n(3 rows)", 4),
        ("\nSummary\nDebits,Credits\n20,4.5\n", 3),
        ("Closing balance as of 6 March,,,812\n", 1),
    ],
)
def test_read_csv_skips_footer(write_file, tmp_path, footer, line_count):
    path = write_file(STATEMENT_CSV + footer)
    assert read_rows(path) == STATEMENT_ROWS
    reader = TableReader(load_config(make_source_config(path)).sources["s"], "s", ["kind"], tmp_path)
    assert sum(batch.row_count for batch in reader.read(["kind"])) == 3
    assert reader.skipped_row_count == line_count


def test_read_csv_keeps_sparse_or_multiline_last_row(write_file):
    assert read_rows(write_file(STATEMENT_CSV + "guest,2024-03-07,,\n"))[0] == ("guest", "2024-03-07", None, None)
    rows = read_rows(write_file(STATEMENT_CSV + 'u3,2024-03-07,"a\nTotal",4\n'))
    assert rows[-1] == ("u3", "2024-03-07", "a\nTotal", 4)
    with pytest.raises(InputError, match="line 5 has 1 value"):
        read_rows(write_file(STATEMENT_CSV + "u"))


@pytest.mark.parametrize(
    "text",
    [
        STATEMENT_CSV.replace("amount\n", "amount,\n"),
        STATEMENT_CSV.replace("\n", ",\n").replace("amount,", "amount"),
        "Statement,March\n\n" + STATEMENT_CSV.replace("pos", '"pos"\t'),
    ],
)
def test_read_csv_accepts_trailing_delimiters(write_file, tmp_path, text):
    path = write_file(text)
    assert read_rows(path) == STATEMENT_ROWS
    assert FileSetReader(FileConfig.parse({"path": path}), "s", [], tmp_path).columns == STATEMENT_COLUMNS


def test_read_csv_falls_back_to_backslash_escapes(write_file):
    assert read_rows(write_file(STATEMENT_CSV.replace("atm", r'"a \"b\", c"')))[1][2] == 'a "b", c'
    assert read_rows(write_file(STATEMENT_CSV.replace("atm", r'"C:\"')))[1][2] == "C:\\"


def test_read_csv_handles_subtotals_and_string_formulas(write_file):
    text = STATEMENT_CSV.replace("u2,", "Subtotal,1.5\nu2,", 1).replace("u1", '="u1"')
    assert read_rows(write_file(text)) == STATEMENT_ROWS


def test_read_csv_without_header(write_file, tmp_path):
    path = write_file(STATEMENT_CSV.partition("\n")[2].replace(",", ";"))
    assert read_rows(path, header=STATEMENT_COLUMNS) == STATEMENT_ROWS
    assert read_rows(write_file(STATEMENT_CSV, "h.csv"), header=STATEMENT_COLUMNS) == STATEMENT_ROWS
    assert FileSetReader(FileConfig.parse({"path": path}), "s", [], tmp_path).is_headerless
    with pytest.raises(InputError, match="4 columns in order with `header"):
        read_rows(path)
