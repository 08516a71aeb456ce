"""Resolve the patterns of `scorer.exclude` and `scorer.monotone` against the aggregates and the user's columns."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from autorisk.config.scorer import ScorerConfig, matches_pattern
from autorisk.data.labels import Labels
from autorisk.errors import InputError, suggest_name
from autorisk.estimators.base import ColumnInfo
from autorisk.estimators.ensembles import MatrixName
from autorisk.features.aggregates import AggregateTransformer
from autorisk.features.user_features import ColumnSpecs, UserFeatureSpecs, get_column_slices, is_numeric

OMITTED_ESTIMATORS_NOTE = (
    "TF-IDF and the network are left out: they read the events directly, so they cannot honour `scorer.exclude` or "
    "`scorer.monotone` on aggregates."
)
_DIRECTION_SIGNS = {"increasing": 1, "decreasing": -1}
# The keys of the statistics that never fall when an event's amount rises, overall, in a window or by category.
_ORDER_PRESERVING_KEY_PATTERN = re.compile(
    r"(occasion_|recent_)?(mean|min|max|median|first|last|lag_\d|current|sum|sum_positive|sum_a_day)(_by_|_\d|$)"
)


@dataclass(frozen=True)
class ScorerConstraints:
    """The constraints on the base estimators. A stack has positive weights, so they hold for its output too.

    Attributes:
        columns: By name, for the matrices that have named columns.
        named_inputs_only: Whether an aggregate is excluded or constrained. See `build_method_catalog`.
    """

    columns: dict[str, ColumnInfo]
    named_inputs_only: bool

    @classmethod
    def resolve(
        cls,
        config: ScorerConfig,
        aggregates: AggregateTransformer,
        user_columns: UserFeatureSpecs,
        feature_names: Collection[str],
    ) -> Self:
        """Match the patterns of `config`.

        Args:
            config: The patterns.
            aggregates: Fitted with `config`.
            user_columns: The result of `drop_excluded_features`.
            feature_names: The user's features, including the excluded ones.

        Raises:
            InputError: A pattern matches nothing, or a column has two directions.
        """
        aggregate_names = [column.name for column in aggregates.columns]
        for pattern in config.exclude:
            if pattern not in aggregates.matched_exclusions:
                _require_match("exclude", pattern, [*feature_names, *aggregate_names])
        numeric_names = [name for specs in user_columns.values() for name, spec in specs.items() if is_numeric(spec)]
        for pattern in config.monotone:
            _require_match("monotone", pattern, [*numeric_names, *aggregate_names])

        aggregate_columns = ColumnInfo.create_default(len(aggregate_names))
        aggregate_columns.directions[:] = [_get_direction(name, config.monotone) for name in aggregate_names]
        columns = {role: _describe_user_columns(specs, config.monotone) for role, specs in user_columns.items()}
        columns |= {MatrixName.AGGREGATES: aggregate_columns, MatrixName.RANKS: aggregate_columns}
        return cls(columns, bool(aggregates.matched_exclusions or aggregate_columns.directions.any()))

    def validate_target(self, labels: Labels) -> None:
        """Raise `InputError` if there is a monotone constraint and `labels` have no single output to constrain."""
        if labels.output_count > 2 and any(columns.directions.any() for columns in self.columns.values()):
            raise InputError(
                f"scorer.monotone: target {labels.name!r} has {labels.output_count} classes, so its risk has no "
                "direction; use a binary or numeric target, or remove the key"
            )


def drop_excluded_features(user_columns: UserFeatureSpecs, patterns: Sequence[str]) -> UserFeatureSpecs:
    """Return `user_columns` without the features that match any of `patterns`. The baseline is always kept."""
    features = {
        name: spec
        for name, spec in user_columns.get(MatrixName.FEATURES, {}).items()
        if not any(matches_pattern(name, pattern) for pattern in patterns)
    }
    return {role: specs for role, specs in (user_columns | {MatrixName.FEATURES.value: features}).items() if specs}


def drop_non_monotone_aggregates(aggregates: AggregateTransformer, patterns: Collection[str]) -> AggregateTransformer:
    """Make a constraint on a whole amount field, `SOURCE.FIELD.*`, hold for the amounts of the events themselves.

    That requires dropping the aggregates that can fall when an amount rises, such as its deviation, its trend, and the
    ratios of other amounts to it.
    """
    amount_fields = (f"{source.name}.{name}" for source in aggregates.plan.sources for name in source.amount_fields)
    fields = {field for field in amount_fields if any(matches_pattern(f"{field}.", pattern) for pattern in patterns)}
    indices = [
        index
        for index, column in enumerate(aggregates.columns)
        if column.secondary_field not in fields
        and (column.field not in fields or _ORDER_PRESERVING_KEY_PATTERN.match(column.key))
    ]
    return replace(
        aggregates,
        columns=[aggregates.columns[index] for index in indices],
        bin_edges=aggregates.bin_edges.take(indices, axis=1),
        normal_scores=aggregates.normal_scores[indices],
    )


def _require_match(config_key: str, pattern: str, names: list[str]) -> None:
    if not any(matches_pattern(name, pattern) for name in names):
        kind = "numeric feature" if config_key == "monotone" else "feature"
        raise InputError(
            f"scorer.{config_key}: {pattern!r} matches no aggregate and no {kind}; {suggest_name(pattern, names)}"
        )


def _get_direction(name: str, monotone: Mapping[str, str]) -> int:
    signs = {_DIRECTION_SIGNS[direction] for pattern, direction in monotone.items() if matches_pattern(name, pattern)}
    if len(signs) > 1:
        raise InputError(f"scorer.monotone: {name!r} matches both directions; make the patterns more specific")
    return sum(signs)


def _describe_user_columns(specs: ColumnSpecs, monotone: Mapping[str, str]) -> ColumnInfo:
    blocks = get_column_slices(specs)
    columns = ColumnInfo.create_default(max(block.stop for block in blocks.values()))
    for name, block in blocks.items():
        if is_numeric(specs[name]):
            columns.directions[block.start] = _get_direction(name, monotone)
        else:
            columns.missing_indicators[np.arange(block.start, block.stop - 1)] = block.stop - 1
    return columns
