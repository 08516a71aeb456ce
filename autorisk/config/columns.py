"""Comparison of column names, and the syntax of composite names (`Date + Time`) and nested names (`a.b`)."""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate

DATETIME_COLUMN_SEPARATOR = " + "  # `time: [Date, Time]` is stored as the composite name "Date + Time".
MAX_DATETIME_COLUMNS = 3  # Date, time of day and time zone.


@lru_cache(4096)
def normalize_column_name(name: str) -> str:
    """Return the form in which column names are compared: NFKC-normalized, stripped and case-folded."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def normalize_column_names(names: Iterable[str]) -> set[str]:
    """Return the set of the normalized `names`."""
    return set(map(normalize_column_name, names))


def expand_column_names(names: list[str]) -> list[str]:
    """Return `names`, followed by the stored columns that they may be derived from.

    `Date + Time` adds `Date` and `Time`, and `a.b` adds `a`.
    """
    components = [component for name in names for component in name.split(DATETIME_COLUMN_SEPARATOR)]
    prefixes = [
        prefix for component in components for prefix in accumulate(component.split("."), "{}.{}".format) if prefix
    ]
    return list(dict.fromkeys([*names, *components, *prefixes]))
