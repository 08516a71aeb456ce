import pyarrow as pa
import pytest

from autorisk import InputError
from autorisk.io.parsing.amounts import AmountParser
from autorisk.io.parsing.errors import AmbiguousDecimalError, ParseError
from tests.io.helpers import STATEMENT_CSV, read_array_values, read_csv_values, read_rows


@pytest.mark.parametrize(
    ("strings", "expected"),
    [
        (["1.234", "1.234,50", "-3"], [1234, 1234.5, -3]),
        (["1,234", "12.5", "1,23,456.00"], [1234, 12.5, 123456]),
        (["1 234 567,5 €", "12,5-", "EUR 3", "−1"], [1234567.5, -12.5, 3, -1]),
        (["-$5", "$-5", "1e3", "+.5", "NaN", ""], [-5, -5, 1000, 0.5, None, None]),
    ],
)
def test_parse_amounts_accepts_number_formats(write_file, strings, expected):
    assert read_csv_values(write_file, strings, "amount") == expected


@pytest.mark.parametrize(
    ("strings", "expected"),
    [
        (["60.88 CR", "1,708.54 DR", "5Dr", "0.00", "-"], [60.88, -1708.54, -5, 0, None]),
        (["10.50 DBT", "10.50 CRD", "DR 3"], [-10.5, 10.5, -3]),
        (["10,50 S", "10,50 H"], [-10.5, 10.5]),
        (["Ksh1,200.00", "KES 3 DR", "—"], [1200, -3, None]),
        (["1 200,50 руб.", "-3 ₽"], [1200.5, -3]),
        (["R 12.50", "- R3"], [12.5, -3]),
        (["100 IDR", "Rp 5"], [100, 5]),
    ],
)
def test_parse_amounts_accepts_indicators_and_currencies(strings, expected):
    assert read_array_values(strings, "amount") == expected


def test_parse_amounts_requires_decimal_for_ambiguous_comma(write_file):
    with pytest.raises(InputError, match="set `decimal"):
        read_csv_values(write_file, ["1,234", "5"], "amount")
    assert read_csv_values(write_file, ["1,234", "5"], "amount", decimal=",") == [1.234, 5]


def test_parse_amounts_requires_decimal_for_ambiguous_point(write_file):
    path = write_file(STATEMENT_CSV.replace("1.5", "-2.000"))
    with pytest.raises(InputError, match="set `decimal"):
        read_rows(path)
    assert read_rows(path, decimal=",")[0][3] == -2000


@pytest.mark.parametrize(
    ("strings", "message"),
    [
        (["100 USD", "100 JPY"], "also has 'USD'"),
        (["$1", "€1"], r"also has '\$'"),
        (["10.50", "10.50 CR"], "mark the debits too"),
    ],
)
def test_parse_amounts_rejects_inconsistent_column(strings, message):
    with pytest.raises(InputError, match=message):
        read_array_values(strings, "amount")


@pytest.mark.parametrize(("string", "error_type"), [("1,234", AmbiguousDecimalError), ("lots", ParseError)])
def test_parse_amounts_error_attributes(string, error_type):
    parser = AmountParser(lambda: iter(()), decimal_mark=None)
    with pytest.raises(ParseError) as error_info:
        parser.parse(pa.array(["5", "5", string]), point_is_decimal=False)
    error = error_info.value
    assert type(error) is error_type
    assert error.row_index == 2
    assert error.message.startswith(f"has {string!r}, which")
    assert error.message_without_value.startswith("has a value which")
    assert string not in error.message_without_value
