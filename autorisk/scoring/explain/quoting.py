"""Choose the column whose value a reason quotes. See `surrogate` and `reason_codes` for the terms."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from autorisk.features.aggregates import AggregateColumn, FeatureUnit
from autorisk.scoring.explain.surrogate import Explainer

NO_INDEX = -1
MIN_EXPLAINED_EFFECT_FRACTION = 1 / 3  # Of a code's effect, which a quoted category value must explain.
_MIN_VALUE_FRACTION = 0.5  # Of the positive column effects of a code, which a quoted category value must hold.
_BASE_PRIORITY = 1e-3  # Lets a column without a positive effect be quoted when no other column of its code can.
_MIN_DIFFERENCE = 0.02  # From the reference value: relative, and for a proportion also absolute.
_TOTAL_PRIORITY_FACTOR = 0.4  # A total may be meaningless, such as a sum of balances.


class ColumnSelection(NamedTuple):
    """Column indices, or `NO_INDEX`. Both arrays have shape [sample_count, output_code_count].

    Attributes:
        adverse: A column whose value differs from the reference in the direction of higher scores.
        quoted: Such a column that is also fit to be quoted.
    """

    adverse: np.ndarray
    quoted: np.ndarray


class ColumnSelector:
    """Selects a plain statistic for each output code, or a category value that carries much of the code's effect.

    Args:
        explainer: The reference statistics of `columns`.
        columns: The aggregates, followed by the user's columns.
        output_indices: The output code of each column, shape [column_count].
        subword_fields: The `SOURCE.FIELD`s whose values are subword tokens, which are never quoted.
    """

    def __init__(
        self,
        explainer: Explainer,
        columns: Sequence[AggregateColumn],
        output_indices: np.ndarray,
        subword_fields: Collection[str],
    ) -> None:
        self._explainer = explainer
        self._columns_by_output = {
            index: np.flatnonzero(output_indices == index) for index in np.unique(output_indices)
        }
        self._is_flag = np.array([column.unit == FeatureUnit.FLAG for column in columns])
        self._is_share = np.array([column.unit == FeatureUnit.SHARE for column in columns])
        self._is_user_column = np.array([not column.source for column in columns])
        self._has_value = np.array([column.value is not None for column in columns])
        self._is_plain = np.array([_is_plain(column, subword_fields) for column in columns])
        self._is_plain &= ~(self._is_share & _is_outside_unit_interval(explainer.reference_values))
        self._priority_factors = np.array([_get_priority_factor(column) for column in columns])
        relative_thresholds = _MIN_DIFFERENCE * np.abs(explainer.reference_values) * ~self._is_user_column
        self._min_differences = np.maximum(relative_thresholds, np.where(self._is_share, _MIN_DIFFERENCE, 1e-6))

        # A group holds the columns of one output code that are restricted to the same value, or to none.
        group_keys = [(index, column.value) for index, column in zip(output_indices, columns, strict=True)]
        group_index_by_key = {key: index for index, key in enumerate(dict.fromkeys(group_keys))}
        self._group_indices = np.array([group_index_by_key[key] for key in group_keys])
        self._group_outputs = np.array([index for index, _ in group_index_by_key])
        self._sum_by_group = _build_sum_matrix(self._group_indices)
        self._sum_by_output = _build_sum_matrix(self._group_outputs)

    def select_columns(
        self, values: np.ndarray, column_effects: np.ndarray, output_effects: np.ndarray, outcome: int
    ) -> ColumnSelection:
        """Select the columns of each sample.

        Args:
            values: Shape [sample_count, column_count].
            column_effects: Shape [sample_count, column_count].
            output_effects: The reported effects, shape [sample_count, output_code_count].
            outcome: The index of the outcome.
        """
        explainer = self._explainer
        correlations = explainer.score_correlations[outcome]
        is_adverse_value = (values - explainer.reference_values) * np.sign(correlations) > self._min_differences
        # A flag that most of the reference population has is not a reason.
        is_risk_flag = (correlations > 0) & (explainer.reference_flag_rates < 0.5)
        is_adverse_flag = (values == 1) & (is_risk_flag | self._is_user_column)
        is_adverse = np.where(self._is_flag, is_adverse_flag, is_adverse_value)
        priorities = is_adverse * (column_effects.clip(0) + _BASE_PRIORITY) * (np.abs(correlations) + 0.01)
        priorities *= self._priority_factors
        priorities += 1e-12 * (self._is_user_column & np.isnan(values))  # A missing feature is a reason too.

        is_quotable = self._is_plain & ~(self._is_share & _is_outside_unit_interval(values))
        is_quotable &= ~self._has_value | self._find_dominant_values(column_effects, output_effects)
        adverse, quoted = self._find_best_columns(
            np.stack([priorities, priorities * is_quotable]), output_effects.shape
        )
        return ColumnSelection(adverse, quoted)

    def _find_dominant_values(self, column_effects: np.ndarray, output_effects: np.ndarray) -> np.ndarray:
        """Return whether each column's group has a large share of its code's effect, shaped as `column_effects`."""
        group_effects = (self._sum_by_group @ column_effects.T).T
        positive_totals = (self._sum_by_output @ group_effects.clip(0).T).T
        thresholds = np.maximum(
            _MIN_VALUE_FRACTION * positive_totals[:, self._group_outputs],
            MIN_EXPLAINED_EFFECT_FRACTION * output_effects[:, self._group_outputs],
        )
        return (group_effects >= thresholds)[:, self._group_indices]

    def _find_best_columns(self, priorities: np.ndarray, output_shape: tuple[int, ...]) -> np.ndarray:
        """Reduce `priorities`, shape [2, sample_count, column_count], to each output code's best positive column."""
        best_columns = np.full((len(priorities), *output_shape), NO_INDEX)
        for output_index, candidates in self._columns_by_output.items():
            candidate_priorities = priorities[..., candidates]
            best = candidates[candidate_priorities.argmax(axis=-1)]
            best_columns[..., output_index] = np.where(candidate_priorities.max(axis=-1) > 0, best, NO_INDEX)
        return best_columns


def _build_sum_matrix(group_indices: np.ndarray) -> sparse.csr_array:
    """Return the matrix that sums items by `group_indices`, shape [group_count, item_count]."""
    item_count = len(group_indices)
    return sparse.csr_array((np.ones(item_count, np.float32), (group_indices, np.arange(item_count))))


def _is_outside_unit_interval(values: np.ndarray) -> np.ndarray:
    return (values < 0) | (values > 1)


def _is_plain(column: AggregateColumn, subword_fields: Collection[str]) -> bool:
    """Return whether an applicant could understand `column`."""
    has_subword = column.value is not None and column.field in subword_fields
    return not (column.is_technical or has_subword)


def _get_priority_factor(column: AggregateColumn) -> float:
    """Return the factor, from 0 (never) to 1, by which `column` is preferred."""
    if column.unit == FeatureUnit.CODE or column.has_private_value:
        return 0.0
    return _TOTAL_PRIORITY_FACTOR if column.is_total else 1.0
