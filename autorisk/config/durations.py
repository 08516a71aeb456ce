"""Parsing of duration strings such as `90d` or `6mo`."""

import re
from typing import Annotated

from pydantic import AfterValidator

# A month and a year have their mean length in the Gregorian calendar.
_SECONDS_PER_UNIT = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400, "mo": 2_629_746, "y": 31_556_952}
_MAX_DURATION_SECONDS = 2000 * _SECONDS_PER_UNIT["y"]


def parse_duration(duration: str) -> tuple[int, str]:
    """Split a duration into its count and its unit: `6mo` gives `(6, "mo")`.

    Raises:
        ValueError: If `duration` is malformed or exceeds 2,000 years.
    """
    match = re.fullmatch(r"([1-9]\d{0,4}) ?(s|min|h|d|w|mo|y)", duration)
    if not match or int(match[1]) * _SECONDS_PER_UNIT[match[2]] > _MAX_DURATION_SECONDS:
        raise ValueError(
            f"found {duration!r}; write a positive integer and one of s, min, h, d, w, mo, y, such as 365d"
        )
    return int(match[1]), match[2]


def to_microseconds(duration: str) -> int:
    """Convert a duration to microseconds, using the mean length of a month or a year."""
    count, unit = parse_duration(duration)
    return count * _SECONDS_PER_UNIT[unit] * 1_000_000


def _validate_duration(duration: str) -> str:
    parse_duration(duration)
    return duration


Duration = Annotated[str, AfterValidator(_validate_duration)]
