"""Pydantic field types that are shared by several sections of the config.

They are plain assignments, since pydantic would turn a `type` alias into a separate definition of the JSON schema.
"""

import codecs
from typing import Annotated, Any
from zoneinfo import available_timezones

from pydantic import AfterValidator, BeforeValidator

from autorisk.config.columns import DATETIME_COLUMN_SEPARATOR, MAX_DATETIME_COLUMNS
from autorisk.config.extraction import validate_extract_pattern
from autorisk.errors import suggest_name


def ensure_list(value: Any) -> list[Any]:
    """Convert a list or tuple to a list, and wrap any other value in a list."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _coerce_scalar_to_string(value: Any) -> Any:
    return value if isinstance(value, dict | list | None) else str(value)


def _coerce_match_values(value: Any) -> list[Any]:
    return ["" if item is None else item for item in ensure_list(value)]


def _join_datetime_columns(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    if not 1 <= len(value) <= MAX_DATETIME_COLUMNS:
        raise ValueError(f"found {len(value)} columns; give one, or the date, the time of day and optionally the zone")
    return DATETIME_COLUMN_SEPARATOR.join(map(str, value))


def _validate_timezone(name: str) -> str:
    timezones = available_timezones()
    if name not in timezones:
        raise ValueError(f"unknown time zone {name!r}; {suggest_name(name, sorted(timezones))}")
    return name


def _validate_encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"unknown encoding {name!r}; use a name such as utf-8, gb18030 or windows-1252") from None


CoercedString = Annotated[str, BeforeValidator(_coerce_scalar_to_string, str | float | bool)]
StringList = Annotated[list[CoercedString], BeforeValidator(ensure_list, CoercedString | list[CoercedString])]
# Values to match in a column. Null is converted to "", which matches a missing value.
MatchValues = Annotated[
    list[CoercedString], BeforeValidator(_coerce_match_values, CoercedString | list[CoercedString | None] | None)
]
TimeColumn = Annotated[str, BeforeValidator(_join_datetime_columns, str | list[str])]
TimezoneName = Annotated[str, AfterValidator(_validate_timezone)]
EncodingName = Annotated[str, AfterValidator(_validate_encoding)]
ExtractPattern = Annotated[str, AfterValidator(validate_extract_pattern)]
