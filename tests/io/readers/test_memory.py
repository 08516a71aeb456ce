from datetime import date, datetime
from zoneinfo import ZoneInfo

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from autorisk import InputError
from tests.fixtures.builders import read_source_events
from tests.io.helpers import AMOUNT_FIELDS, get_field_values, read_array_values, read_rows


def test_object_column_with_several_kinds_of_time():
    times = [date(2024, 3, 1), datetime(2024, 3, 2, 10), datetime(2024, 3, 3, 10, 5, tzinfo=ZoneInfo("Asia/Jakarta"))]
    frame = pd.DataFrame({"user": "u", "time": pd.Series(times, dtype=object), "amount": 1})
    expected = ["2024-02-29T17:00:00Z", "2024-03-02T03:00:00Z", "2024-03-03T03:05:00Z"]
    assert [row[1] for row in read_rows(frame, AMOUNT_FIELDS, timezone="Asia/Jakarta")] == expected
    with pytest.raises(InputError, match="1709287200"):
        read_rows(frame.assign(time=pd.Series([times[1], times[1], 1709287200], dtype=object)), AMOUNT_FIELDS)


def test_named_range_index_is_column(tmp_path):
    frame = pd.DataFrame({"amount": [1, 2]}, index=pd.RangeIndex(101, 103, name="user"))
    frame.to_parquet(tmp_path / "e.parquet")
    for table in (frame, tmp_path / "e.parquet"):
        assert [event["user"] for event in read_source_events(table, AMOUNT_FIELDS)] == ["101", "102"]


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"user": [1, 2], "amount": [1, "2"], "other": [object(), [1]]}),
        pl.DataFrame({"user": [1, 2], "amount": pl.Series([1, 2], dtype=pl.Int128), "other": [object(), object()]}),
    ],
)
def test_unsupported_column_is_error_only_if_used(frame):
    assert get_field_values(read_source_events(frame, AMOUNT_FIELDS), "amount") == [1, 2]
    with pytest.raises(InputError, match=r"column 'other' .*unsupported"):
        read_source_events(frame, {"other": "category"})


@pytest.mark.parametrize(
    "values",
    [
        pa.chunked_array(pl.Series(["a", "b"], dtype=pl.Categorical)),
        pa.chunked_array(pl.Series([["a"], ["b"]], dtype=pl.List(pl.Enum(["a", "b"])))),
        pa.array([["a"], ["b"]], pa.list_view(pa.string_view())),
        pa.array([b"a", b"b"], pa.binary(1)),
        pc.run_end_encode(pa.array(["a", "b"])),
    ],
)
def test_arrow_layouts(values):
    assert read_array_values(values, "category") == ["a", "b"]


@pytest.mark.parametrize("dtype", [pa.date64(), pa.timestamp("s"), pa.timestamp("us")])
def test_time_that_would_overflow_rejected(dtype):
    with pytest.raises(InputError, match="past the year 9999"):
        read_array_values(pa.array([2**62], dtype), "time")


@pytest.mark.parametrize("time_format", [None, "epoch_ms"])
def test_zero_in_time_field_is_missing(time_format):
    assert read_array_values(["0", "1709287200000"], "time", time_format=time_format) == [None, "2024-03-01T10:00:00Z"]
    assert read_array_values([0], "time", time_format=time_format) == [None]
