import pytest

from autorisk.clock import compute_known_times, format_timestamp
from tests.io.helpers import AMOUNT_FIELDS, read_with_formats


def read_first_known_time(times, trained_formats=None, timezone=None):
    columns = {"user": ["u"] * len(times), "time": times, "amount": [1] * len(times)}
    events, formats = read_with_formats(columns, AMOUNT_FIELDS, trained_formats, timezone=timezone)
    known_times = compute_known_times(events["time"].to_numpy(), events["time_precision"].to_numpy(), timezone)
    return format_timestamp(known_times[0]).removesuffix("Z").removesuffix(".999999"), formats


@pytest.mark.parametrize(
    ("clocks", "timezone", "expected"),
    [
        (["12:00", "12:00", "12:00"], None, "2024-03-04T23:59:59"),
        (["12:00", "12:00", "12:00"], "Europe/Prague", "2024-03-04T22:59:59"),
        (["23:00Z", "23:00Z", "22:00Z"], None, "2024-03-05T22:59:59"),
        (["18:30", "18:30", "18:30"], None, "2024-03-05T18:29:59"),
        (["23:59:59", "23:59:59", "23:59:59"], None, "2024-03-04T23:59:59"),
        (["12:00", "12:00", "12:01"], None, "2024-03-04T12:00:00"),
        (["12:00", "11:00", "13:00"], None, "2024-03-04T12:00:00"),
    ],
)
def test_known_time_is_same_in_training_and_in_one_row(clocks, timezone, expected):
    dates = ["2024-03-04", "2024-03-05", "2024-07-01"]
    times = [f"{date}T{clock}" for date, clock in zip(dates, clocks, strict=True)]
    known_time, formats = read_first_known_time(times, timezone=timezone)
    assert known_time == expected
    assert read_first_known_time(times[:1], formats, timezone)[0] == expected


def test_padding_not_inferred_from_new_data():
    _, formats = read_first_known_time(["2024-03-04T09:10", "2024-03-05T12:00", "2024-03-06T17:45"])
    assert read_first_known_time([f"2024-03-0{day}T12:00" for day in range(4, 9)], formats)[0] == "2024-03-04T12:00:00"


def test_winter_padding_applies_in_summer():
    _, formats = read_first_known_time([f"2024-01-0{day}T23:00Z" for day in range(4, 9)])
    assert read_first_known_time(["2024-07-01T22:00Z"], formats)[0] == "2024-07-02T21:59:59"
    assert read_first_known_time(["2024-07-01T09:15Z"], formats)[0] == "2024-07-01T09:15:00"
