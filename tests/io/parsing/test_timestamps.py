from datetime import date

import pandas as pd
import pyarrow as pa
import pytest

from autorisk import InputError
from tests.fixtures.builders import read_source_events
from tests.io.helpers import read_array_values, read_csv_times


@pytest.mark.parametrize(
    "string",
    [
        "2024.3.4 9:05",
        "2024-03-04T17:05:00+08:00",
        "2024-03-04 04:05:00.000 -0500",
        "4 Mar 2024 9:05 AM",
        "04MAR2024:09:05:00",
        "2024年3月4日 09:05",
        "20240304090500",
        "202403040905",
        *(str(1709543100 * 1000**power) for power in range(4)),
    ],
)
def test_parse_timestamps_infers_format(write_file, string):
    assert read_csv_times(write_file, [string]) == ["2024-03-04T09:05:00Z"]


def test_parse_timestamps_accepts_typed_columns():
    arrays = [pa.array([pd.Timestamp("2024-03-04")], pa.timestamp(unit)) for unit in ("s", "ms", "us", "ns")]
    for times in [*arrays, pa.array([date(2024, 3, 4)]), pa.array([20240304]), pa.array([1709510400.0])]:
        [event] = read_source_events(pa.table({"user": [1], "kind": ["a"], "t": times}), time="t")
        assert event["time"] == "2024-03-04T00:00:00Z"


def test_parse_timestamps_requires_format_if_ambiguous(write_file):
    for string in ("03/04/2024", "03/04/24", "45355"):
        with pytest.raises(InputError, match="time_format"):
            read_csv_times(write_file, [string])
    assert read_csv_times(write_file, ["03/04/24"], time_format="%d/%m/%y") == ["2024-04-03T00:00:00Z"]


def test_parse_timestamps_infers_date_order_across_files(write_file, tmp_path):
    write_file("user,kind,t\n1,a,03/04/2024\n", "1.txt")
    write_file("user,kind,t\n2,a,25/04/2024\n", "2.txt")
    assert read_source_events(tmp_path / "*.txt", time="t")[0]["time"] == "2024-04-03T00:00:00Z"


@pytest.mark.parametrize("time_format", [None, "%d %b %Y"])
def test_parse_timestamps_translates_month_names(time_format):
    strings = ["14 Mär 2024", "15 août 2024", "16 Dic 2024", "17 May 2024"]
    dates = [value[:10] for value in read_array_values(strings, "time", time_format=time_format)]
    assert dates == ["2024-03-14", "2024-08-15", "2024-12-16", "2024-05-17"]
