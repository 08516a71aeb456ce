"""New data is read with the formats of training, whatever its other rows look like."""

import pytest

from autorisk import InputError
from tests.io.helpers import AMOUNT_FIELDS, read_with_formats


def read_values(values, trained_formats=None, column="amount", fields=AMOUNT_FIELDS):
    columns = {"user": [f"u{index}" for index in range(len(values))], "time": ["2024-03-04"] * len(values)}
    events, formats = read_with_formats(
        columns | {"amount": [1] * len(values), column: values}, fields, trained_formats
    )
    return events["time" if column == "time" else "f0"].to_pylist(), formats


@pytest.mark.parametrize(
    ("column", "training_value", "ambiguous_value", "contradicting_value"),
    [
        ("amount", "12,50", "1.234", "12.50"),
        ("amount", "12.50", "1.234", "12,50"),
        ("amount", 12.5, "1.234", "12,50"),
        ("time", "25/04/2024", "03/04/2024", "04/25/2024"),
    ],
)
def test_other_rows_never_reinterpret_ambiguous_value(column, training_value, ambiguous_value, contradicting_value):
    _, formats = read_values([training_value], None, column)
    expected = read_values([ambiguous_value, str(training_value)], None, column)[0][:1]
    assert read_values([ambiguous_value], formats, column)[0] == expected
    assert read_values([contradicting_value], formats, column)[0] == read_values([training_value], None, column)[0]
    for values in ([ambiguous_value, contradicting_value], [contradicting_value, ambiguous_value]):
        with pytest.raises(InputError, match=ambiguous_value):
            read_values(values, formats, column)


def test_counter_in_request_is_not_taken_for_date():
    _, formats = read_values([5, 45_000, 20_240_304], None, "time")
    for counter in (45_000, 20_240_304):
        assert read_values([counter], formats, "time")[0] == [counter * 1_000_000]


def test_text_in_request_is_not_taken_for_list():
    _, formats = read_values(["your code", "[1, 2]", "paid"], None, "body", {"body": "text"})
    assert read_values(["[1, 2]"], formats, "body", {"body": "text"})[0] == ["[1, 2]"]
