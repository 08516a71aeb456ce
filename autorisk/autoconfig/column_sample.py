"""The values and inferred properties of one column."""

import re
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
import pyarrow as pa

from autorisk.io.parsing.timestamps import TimestampKind
from autorisk.utils.personal_data import tokenize_column_name


class ColumnType(StrEnum):
    """The inferred type of a column. Except for `TIME_OF_DAY` and `UNUSABLE`, the values are field kinds."""

    TIME = "time"
    TIME_OF_DAY = "time_of_day"
    AMOUNT = "amount"
    CATEGORY = "category"
    TEXT = "text"
    UNUSABLE = "unusable"


@dataclass(eq=False)
class ColumnSample:
    """One column in the first rows of a table. Instances compare and hash by identity.

    Attributes:
        name: The column name.
        column_type: The inferred type.
        distinct_values: The non-null values as strings, in order of first occurrence.
        null_count: The number of rows without a value.
        is_list: Whether each row holds a list. If so, `distinct_values` are those of the elements.
        value_indices: Each row's index in `distinct_values`, or -1 for null. Empty for a list column.
        is_id: Whether the values are identifiers, so that numbers among them have no magnitude.
        warning: Why the column needs a further setting or cannot be read. It never quotes a value.
        has_ambiguous_decimal: Whether `warning` is about the decimal mark.
        timestamp_kind: For a time column, the kind of its timestamps.
        unparsable_rate: For a time column, the fraction of values that no format could parse.
    """

    name: str
    column_type: ColumnType
    distinct_values: pa.Array
    null_count: int
    is_list: bool = False
    value_indices: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    is_id: bool = False
    warning: str = ""
    has_ambiguous_decimal: bool = False
    timestamp_kind: TimestampKind | None = None
    unparsable_rate: float = 0.0

    @property
    def cardinality(self) -> int:
        """The number of distinct non-null values."""
        return len(self.distinct_values)

    @property
    def is_unique(self) -> bool:
        """Whether every row has a different, non-null value."""
        return not self.is_list and self.cardinality == len(self.value_indices)

    def matches_name(self, *patterns: re.Pattern[str]) -> bool:
        """Return whether the column's name matches any of `patterns`, which come from `name_patterns`."""
        tokens = tokenize_column_name(self.name)
        return any(pattern.search(tokens) for pattern in patterns)
