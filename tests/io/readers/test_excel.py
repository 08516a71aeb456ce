import re
import zipfile
from datetime import date, datetime

import openpyxl
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from autorisk import InputError
from autorisk.io.readers.opening import list_tables
from tests.io.helpers import STATEMENT_COLUMNS, STATEMENT_ROWS, read_rows


@pytest.fixture
def workbook():
    """A workbook with a cover worksheet, and the worksheet `tx` with a title, two rows and a total."""
    workbook = openpyxl.Workbook()
    workbook.active.append(["About this export"])
    worksheet = workbook.create_sheet("tx")
    for row in [
        ["Statement"],
        [],
        STATEMENT_COLUMNS,
        ["u1", date(2024, 3, 4), "pos", "1.50"],
        ["u2", datetime(2024, 3, 5, 9), 5411, 1.234],
        ["Total", None, None, 2.734],
    ]:
        worksheet.append(row)
    return workbook


def test_read_workbook_selects_worksheet_by_user_column(workbook, tmp_path):
    path = tmp_path / "e.xlsm"
    workbook.save(path)
    assert read_rows(path) == [STATEMENT_ROWS[0], ("u2", "2024-03-05T09:00:00Z", "5411", 1.234)]
    assert list_tables(str(path)) == ["Sheet", "tx"]


def test_read_workbook_requires_table_if_ambiguous(workbook, tmp_path):
    path = tmp_path / "e.xlsm"
    workbook.copy_worksheet(workbook["tx"])["D5"] = "lots"
    workbook.save(path)
    with pytest.raises(InputError, match="name one as `table`"):
        read_rows(path)
    with pytest.raises(InputError, match="sheet 'tx Copy': row 5: column 'amount' has 'lots'"):
        read_rows(path, table="tx copy")


@pytest.mark.parametrize(
    ("value", "message"), [("#DIV/0!", "has '#DIV/0!'"), ("=1+1", "has a formula without its result")]
)
def test_read_workbook_rejects_failed_formula(workbook, tmp_path, value, message):
    workbook["tx"]["D4"] = value
    workbook.save(tmp_path / "e.xlsm")
    with pytest.raises(InputError, match=f"row 4: column 'amount' {message}"):
        read_rows(tmp_path / "e.xlsm", table="tx")


def save_worksheet(path, rows, merged_ranges=()):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell_range in merged_ranges:
        workbook.active.merge_cells(cell_range)
    workbook.save(path)
    return path


def test_merged_cell_applies_to_each_of_rows(tmp_path):
    rows = [["Statement"], STATEMENT_COLUMNS, ["u1", "2024-03-04", "pos", 1], [None, "2024-03-05", None, 2]]
    path = save_worksheet(tmp_path / "e.xlsx", rows, ["A1:D1", "A3:A4", "C3:C4"])
    assert read_rows(path) == [("u1", "2024-03-04", "pos", 1), ("u1", "2024-03-05", "pos", 2)]


@pytest.mark.parametrize("vertical_ranges", [["A1:A2", "B1:B2"], []])
def test_two_row_header(tmp_path, vertical_ranges):
    header = [["user", "time", "Amount", None, "Fee", None], [None, None, "Debit", "Credit", "Debit", "Waived"]]
    path = save_worksheet(
        tmp_path / "e.xlsx", [*header, ["u", "2024-03-04", 1, 2, 3, 4]], ["C1:D1", "E1:F1", *vertical_ranges]
    )
    assert read_rows(path, dict.fromkeys(["Amount Debit", "Credit", "Fee Debit"], "amount")) == [
        ("u", "2024-03-04", 1, 2, 3)
    ]


def test_id_rounded_to_15_digits_rejected(tmp_path):
    path = save_worksheet(tmp_path / "e.xlsx", [STATEMENT_COLUMNS, [4000123456780010, "2024-03-04", "pos", 1]])
    with pytest.raises(InputError, match="row 2: column 'user' has an id that has lost digits"):
        read_rows(path)


def test_placeholder_formula_result_rejected(tmp_path):
    template = save_worksheet(tmp_path / "t.xlsx", [STATEMENT_COLUMNS, ["u", "2024-03-04", "pos", "=1+1"]])

    def save_with_result(result):
        with zipfile.ZipFile(template) as source, zipfile.ZipFile(tmp_path / "e.xlsx", "w") as target:
            for name in source.namelist():
                target.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>%d</v>" % result, source.read(name)))
        return tmp_path / "e.xlsx"

    assert read_rows(save_with_result(2))[0][-1] == 2
    with pytest.raises(InputError, match="formula without its result"):
        read_rows(save_with_result(0))


def test_serial_numbers_from_1904_rejected(workbook, tmp_path):
    workbook.epoch = CALENDAR_MAC_1904
    workbook.save(tmp_path / "e.xlsx")
    assert read_rows(tmp_path / "e.xlsx")[0] == STATEMENT_ROWS[0]
    with pytest.raises(InputError, match="counts days from 1904"):
        read_rows(tmp_path / "e.xlsx", time_format="spreadsheet")
