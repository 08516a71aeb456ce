import pytest

from autorisk import InputError
from tests.fixtures.builders import read_source_events
from tests.io.helpers import get_field_values, read_csv_values


@pytest.mark.parametrize("field_type", ["category", "text"])
def test_parse_lists_reports_scalar_value(write_file, field_type):
    with pytest.raises(InputError, match=r"row 2 \(line 3\): column 'x' has 'None', in a column of lists"):
        read_csv_values(write_file, ["['a', 'b']", "None", "['c']"], field_type)


def test_has_serialized_lists_ignores_intervals(write_file):
    strings = ["[0, 10)", "[10, 20)", "[20, 30]"]
    assert read_csv_values(write_file, strings, "category") == strings


def test_parse_lists_accepts_null_items(write_file):
    path = write_file('{"user": 1, "body": [null, "a", null]}', "e.jsonl")
    assert get_field_values(read_source_events(path, {"body": "text"}), "body") == [None, "a", None]
