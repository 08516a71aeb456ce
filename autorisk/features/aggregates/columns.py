"""Names, descriptions and units of the aggregate columns."""

import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from autorisk.config.scorer import matches_pattern

_SECONDS_PER_DAY = 86_400
_DURATION_UNITS = ((_SECONDS_PER_DAY, "d", "day"), (3600, "h", "hour"), (60, "min", "minute"), (1, "s", "second"))

# These patterns match statistic keys, which are stable identifiers. A ratio's key has the prefix `to_FIELD.`.
_TECHNICAL_STATISTIC_PATTERN = re.compile(
    r"(to_[^\[]*\.)?"
    r"(std|variation|trend|concentration|(age_)?first|(age_)?lag_[2-5]|last_less_mean|(last|lag_1)_to_mean|low"
    r"|relative|gap_variation|silence|pauses|since_pause)($|[_\[])"
)
_TOTAL_STATISTIC_PATTERN = re.compile(r"(?!sum_a_day$)(sum|momentum)($|_)")
_PRIVATE_VALUE_PATTERN = re.compile(r"\[(.*\.)?no\. \d+\]")
_TOKEN_NUMBER_PATTERN = re.compile(r"\bno\. (\d+)$")
# LightGBM rejects the characters of JSON syntax in a feature name, and XGBoost rejects `[`, `]` and `<`.
_REJECTED_CHARACTERS_PATTERN = re.compile(r'[",:\[\]{}<\x00-\x1f]')
_SEPARATORS_PATTERN = re.compile(r"[\s*;()=]+")
_STATISTIC_BY_KEY = {
    "occasions": "timestamps",
    "occasions_a_day": "timestamps_per_day",
    "events_an_occasion": "events_per_timestamp",
    "occasion_mean": "timestamp_sum_mean",
    "occasion_max": "timestamp_sum_max",
    "occasion_last": "timestamp_sum_last",
    "silence": "age_last_to_mean_gap",
    "silence_to_longest": "age_last_to_max_gap",
    "pauses_1.5": "long_gap_share",
    "pauses_8": "very_long_gap_share",
    "since_pause_1.5": "age_long_gap",
    "since_pause_8": "age_very_long_gap",
    "sum_a_day": "sum_per_day",
    "variety": "distinct_share",
    "room": "last_difference",
    "once": "singletons",
}


class FeatureUnit(StrEnum):
    """The unit of a feature, which determines how a reason presents its value."""

    NUMBER = "number"  # In the unit of the field, such as a currency.
    COUNT = "count"
    SHARE = "share"  # From 0 to 1.
    RATIO = "ratio"  # A quotient that may be negative or exceed 1.
    DAYS = "days"
    FLAG = "flag"
    CODE = "code"  # An ordinal level, whose value means nothing to an applicant.


class AggregateColumn(NamedTuple):
    """Metadata of one column of the aggregate matrix.

    Attributes:
        name: `SOURCE.FIELD.STATISTIC[_WINDOW][.VALUE]`, as `assign_column_names` sets it.
        source: The source's name. It is empty for a column that the user supplied.
        field: `SOURCE.FIELD`. Counts, ages and gaps are attributed to the source's time column.
        secondary_field: The `SOURCE.FIELD` that the statistic is grouped by or divided by, if any.
        description: The meaning in English, as quoted in reasons.
        unit: How the value is presented.
        is_conditional: Whether it is defined only for samples that have a certain value of `secondary_field`.
        key: Identifies the computation within `field`, such as `share[late]`. Stored transformers refer to it, so it
            must never change. It is empty for a user's column.
        statistic: The statistic's name without its window and value, such as `mean` or `sum_by_type`.
        window: The length of the time window, such as `32d`, or None for the whole history.
        value: The category value or the word that the statistic is restricted to, if any.
    """

    name: str
    source: str
    field: str
    secondary_field: str | None
    description: str
    unit: FeatureUnit
    is_conditional: bool
    key: str = ""
    statistic: str = ""
    window: str | None = None
    value: str | None = None

    @property
    def is_technical(self) -> bool:
        """Whether the statistic is hard to explain to an applicant, as a deviation, a trend or a deep lag is."""
        return bool(_TECHNICAL_STATISTIC_PATTERN.match(self.key))

    @property
    def is_total(self) -> bool:
        """Whether the statistic sums an amount, which is meaningless for a stock such as a balance."""
        return bool(_TOTAL_STATISTIC_PATTERN.match(self.key))

    @property
    def is_transition(self) -> bool:
        """Whether the statistic is the rate at which one event type is followed by another."""
        return self.key.startswith("followed[")

    @property
    def has_private_value(self) -> bool:
        """Whether the column refers to a category value that is identified by its token only."""
        return bool(_PRIVATE_VALUE_PATTERN.search(self.key))

    def is_excluded_by(self, pattern: str) -> bool:
        """Return whether `pattern` matches the name, or the name with `secondary_field` in place of `field`."""
        names = [self.name, _format_name(self.secondary_field, self)] if self.secondary_field else [self.name]
        return any(matches_pattern(name, pattern) for name in names)

    def to_state(self) -> dict[str, Any]:
        """Return the column's entry in aggregates.json."""
        return {
            "source": self.source,
            "field": self.field,
            "secondary_field": self.secondary_field,
            "description": self.description,
            "unit": self.unit.value,
            "is_conditional": self.is_conditional,
            "key": self.key,
            "statistic": self.statistic,
            "window": self.window,
            "value": self.value,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> AggregateColumn:
        """Invert `to_state`. The name is left to `assign_column_names`."""
        return cls(
            name="",
            source=state["source"],
            field=state["field"],
            secondary_field=state["secondary_field"],
            description=state["description"],
            unit=FeatureUnit(state["unit"]),
            is_conditional=state["is_conditional"],
            key=state["key"],
            statistic=state["statistic"],
            window=state["window"],
            value=state["value"],
        )


def assign_column_names(columns: Iterable[AggregateColumn]) -> list[AggregateColumn]:
    """Return the columns with names that are unique, even ignoring case, and that LightGBM and XGBoost accept."""
    named_columns = []
    used_names = set()
    for column in columns:
        name = base_name = _format_name(column.field, column)
        number = 1
        while (normalized_name := name.lower().replace(" ", "_")) in used_names:  # LightGBM replaces spaces.
            number += 1
            name = f"{base_name}_{number}"
        used_names.add(normalized_name)
        named_columns.append(column._replace(name=name))
    return named_columns


def _format_name(field: str, column: AggregateColumn) -> str:
    suffix = f"{column.statistic}_{column.window}" if column.window else column.statistic
    if column.value is not None:
        suffix += f".{column.value}"
    return _REJECTED_CHARACTERS_PATTERN.sub("_", f"{field}.{_SEPARATORS_PATTERN.sub('_', suffix)}")


def _get_statistic_name(key: str) -> str:
    """Return the public name of the statistic `key`. Only the part after a ratio's prefix `to_FIELD.` is renamed."""
    prefix, dot, suffix = key.rpartition(".") if key.startswith("to_") else ("", "", key.removeprefix("recent_"))
    return prefix + dot + _STATISTIC_BY_KEY.get(suffix, suffix)


class Variant(NamedTuple):
    """What distinguishes the columns of one statistic: a time window, a category value, or both."""

    key_suffix: str = ""
    description_suffix: str = ""
    window: str | None = None
    value: str | None = None

    @classmethod
    def from_window(cls, days: float) -> Variant:
        """Return the variant for the last `days` before the cutoff."""
        window, text = format_duration(days)
        return cls(f"_{window}", f" in the last {text}", window)

    @classmethod
    def from_value(cls, value_name: str, condition: str) -> Variant:
        """Return the variant for one of `CategoryPlan.value_names`, which follows `condition` in the description."""
        value = format_value_name(value_name)
        return cls(f"[{value_name}]", f" {condition} {value}", value=value)


def format_value_name(value_name: str) -> str:
    """Return one of `CategoryPlan.value_names` for display. A value without a public name is shown as its token."""
    return _TOKEN_NUMBER_PATTERN.sub(r"token \1", value_name)


class FeatureMatrixBuilder:
    """Collects blocks of statistics. Column metadata is built on request only, because scoring does not need it.

    Attributes:
        source: The name of the source that `add` attributes statistics to.
    """

    def __init__(self) -> None:
        self.source = ""
        self._blocks: list[np.ndarray] = []
        self._metadata: list[tuple] = []

    def add(
        self,
        values: np.ndarray,
        field: str,
        key: str,
        description: str,
        unit: FeatureUnit = FeatureUnit.NUMBER,
        variants: Sequence[Variant] = (Variant(),),
        secondary_field: str | None = None,
        is_conditional: bool = False,
        window: str | None = None,
    ) -> None:
        """Add one column for each variant of a statistic. See `AggregateColumn` for the other arguments.

        Args:
            values: Shape [variant_count, sample_count], or [sample_count] without variants.
            field: The field's name within the current source.
            key: The statistic's identifier.
            window: The window of all variants, if it is not part of their keys.
        """
        self._blocks.append(values if values.ndim == 2 else values[None])
        self._metadata.append(
            (self.source, field, key, description, unit, variants, secondary_field, is_conditional, window)
        )

    def build_columns(self) -> list[AggregateColumn]:
        """Return the metadata of all columns, in matrix order."""
        return assign_column_names(
            AggregateColumn(
                name="",
                source=source,
                field=f"{source}.{field}",
                secondary_field=secondary_field,
                description=text + variant.description_suffix,
                unit=unit,
                is_conditional=is_conditional,
                key=key + variant.key_suffix,
                statistic=_get_statistic_name(key),
                window=variant.window or window,
                value=variant.value,
            )
            for source, field, key, text, unit, variants, secondary_field, is_conditional, window in self._metadata
            for variant in variants
        )

    def build_matrix(self, column_indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the selected columns as float32, shape [sample_count, column_count], with NaN for infinities."""
        with np.errstate(over="ignore"):
            values = np.concatenate(self._blocks, dtype=np.float32, casting="unsafe")[column_indices]
        values[np.isinf(values)] = np.nan
        return np.ascontiguousarray(values.T)


def format_duration(days: float) -> tuple[str, str]:
    """Return a duration for a column name and for a description, such as `("14d", "14 days")`."""
    seconds = round(days * _SECONDS_PER_DAY)
    unit_seconds, symbol, noun = next(unit for unit in _DURATION_UNITS if seconds % unit[0] == 0)
    count = seconds // unit_seconds
    plural_suffix = "" if count == 1 else "s"
    return f"{count}{symbol}", f"{count} {noun}{plural_suffix}"


def format_approximate_duration(days: float) -> str:
    """Return a duration to three significant digits in the largest unit that it reaches, such as `1.5 hours`."""
    seconds = days * _SECONDS_PER_DAY
    unit_seconds, _, noun = next((unit for unit in _DURATION_UNITS if seconds >= unit[0]), _DURATION_UNITS[-1])
    number = np.format_float_positional(seconds / unit_seconds, 3, fractional=False, trim="-")
    return f"{number} {noun}" if number == "1" else f"{number} {noun}s"
