"""Reasons: for each sample, the codes that raised its score most, each with a sentence and an effect.

See `surrogate` for the terms outcome, reference population, column and code. An *output code* is what a reason is
reported under: a code, or the group that the user's wording puts it in.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from autorisk.errors import InputError
from autorisk.estimators.ensembles import MatrixName
from autorisk.features.aggregates import AggregateColumn, FeatureUnit
from autorisk.features.user_features import RAW_TEXT_INPUT, UserFeatureSpecs, get_column_slices, is_numeric
from autorisk.scoring.explain.field_effects import PERCENTILES
from autorisk.scoring.explain.quoting import MIN_EXPLAINED_EFFECT_FRACTION, NO_INDEX, ColumnSelector
from autorisk.scoring.explain.surrogate import CodeAggregator, get_column_values
from autorisk.scoring.explain.wording import ReasonText, Wording, format_value, map_to_output_codes
from autorisk.scoring.feature_matrices import FeatureMatrixCache
from autorisk.scoring.scorer import Scorer

_MIN_REGRESSION_EFFECT = 1e-3
_MIN_LOG_ODDS_EFFECT = 0.01
_LOW_EXPLAINED_VARIANCE = 0.8
_SAMPLE_CHUNK_SIZE = 2048

logger = logging.getLogger(__name__)


class Reason(NamedTuple):
    """One factor that raised a score."""

    code: str  # A feature's name, SOURCE.FIELD, or the user's own code for a group of those.
    reason: str
    effect: float  # On the log odds or the regression output, relative to the reference population.


class ReasonGenerator:
    """Sums a scorer's effects by output code, and describes each by the column that best represents it."""

    def __init__(self, scorer: Scorer, wording: Wording | None = None) -> None:
        """Precompute the maps between columns, codes and output codes.

        Raises:
            InputError: `scorer` has no explainer, or `wording` names a code that it does not have.
        """
        if scorer.explainer is None or scorer.ensemble.aggregates is None:
            raise InputError("reasons: this scorer was saved by an earlier release, without an explainer; use --refit")
        self._ensemble = scorer.ensemble
        self._explainer = scorer.explainer
        self._field_effects = scorer.field_effects
        self._wording = wording or {}
        self._min_effect = _MIN_LOG_ODDS_EFFECT if scorer.metadata.classes else _MIN_REGRESSION_EFFECT
        self._population_name = "good applicants" if scorer.stack.output_count == 2 else "all applicants"
        self._score_name = "estimated risk" if scorer.stack.output_count == 2 else "prediction"

        aggregate_columns = scorer.ensemble.aggregates.columns
        user_columns, text_indices = _describe_user_columns(scorer.ensemble.user_columns)
        columns = [*aggregate_columns, *user_columns]
        self._columns = columns
        # For each of the user's columns, the index of its unparsed value in the matrix `RAW_TEXT_INPUT`.
        self._raw_text_indices = dict(enumerate(text_indices, start=len(aggregate_columns)))

        # The codes of the event fields come first, in the order of `FieldEffects`.
        fields = scorer.field_effects.fields if scorer.field_effects else {}
        column_codes = sorted({code for column in columns for code in (column.field, column.secondary_field) if code})
        codes = list(dict.fromkeys([*fields, *column_codes]))
        self._fields = list(fields.values())
        self._aggregator = CodeAggregator(columns, codes)
        self._column_to_field_source = np.array(
            [[column.source == field.source for field in self._fields] for column in columns], np.float32
        )

        output_code_by_code = map_to_output_codes(codes, self._wording)
        self._output_codes = sorted(set(output_code_by_code.values()))
        output_index_by_code = {code: self._output_codes.index(output_code_by_code[code]) for code in codes}
        self._output_indices = np.array(list(output_index_by_code.values()))
        self._code_to_output = np.eye(len(self._output_codes), dtype=np.float32)[self._output_indices]
        column_output_indices = np.array([output_index_by_code[column.field] for column in columns])
        source_plans = scorer.ensemble.aggregates.plan.sources
        subword_fields = {
            f"{source.name}.{category.name}"
            for source in source_plans
            for category in source.categories
            if category.is_text and category.counts_repeated_tokens
        }
        self._selector = ColumnSelector(self._explainer, columns, column_output_indices, subword_fields)
        self._activity_codes = {f"{source.name}.{source.activity_field}" for source in source_plans}
        self._max_events = scorer.ensemble.aggregates.max_events
        self._warn_if_variance_unexplained()

    def explain(self, features: FeatureMatrixCache, count: int) -> list[list[Reason]]:
        """Return up to `count` reasons for each sample, largest effect first.

        With more than two classes, the reasons are those of each sample's most probable class.
        """
        sample_count = len(features.dataset.samples)
        # Both are computed for all samples at once. The chunks then take their rows from the cache.
        predictions = self._ensemble.predict(features)
        _ = features[MatrixName.RANKS]
        outcomes = predictions.argmax(axis=1) if predictions.shape[1] > 2 else np.zeros(sample_count, np.int64)
        reasons: list[list[Reason]] = [[] for _ in range(sample_count)]
        for outcome in np.unique(outcomes):
            outcome_indices = np.flatnonzero(outcomes == outcome)
            for start in range(0, len(outcome_indices), _SAMPLE_CHUNK_SIZE):
                indices = outcome_indices[start : start + _SAMPLE_CHUNK_SIZE]
                chunk = features if len(indices) == sample_count else features.select(indices)
                for row, reason in self._iter_reasons(chunk, outcome, count):
                    reasons[indices[row]].append(reason)
        return reasons

    def _warn_if_variance_unexplained(self) -> None:
        explained_variance = self._explainer.explained_variance.mean()
        if explained_variance < _LOW_EXPLAINED_VARIANCE:
            logger.warning(
                "warning: the aggregates and features account for only %.0f%% of the variance of this score, so many "
                "reasons name a field without quoting a value; the method `aggregates` depends on them more",
                100 * max(explained_variance, 0),
            )

    def _iter_reasons(self, features: FeatureMatrixCache, outcome: int, count: int) -> Iterator[tuple[int, Reason]]:
        """Yield (row, reason) pairs, ordered by row and then by descending effect."""
        values = get_column_values(self._ensemble, features)
        column_effects = self._explainer.compute_effects(self._ensemble, features, outcome)
        summed_effects = self._aggregator.sum_effects(column_effects, values, self._explainer.reference_values)
        transition_effects = self._aggregator.sum_transition_effects(column_effects)
        code_effects, percentiles = self._correct_field_effects(features, outcome, summed_effects - transition_effects)
        code_effects += transition_effects
        effects = code_effects @ self._code_to_output
        adverse_columns, quoted_columns = self._selector.select_columns(values, column_effects, effects, outcome)

        # If the columns explain little of a field's unusually high effect, quoting one of them would mislead. The
        # reason then names the field, provided that it makes up most of the effect of its output code.
        named_fields = np.full(effects.shape, NO_INDEX)
        has_events = (np.abs(values) > 0) @ self._column_to_field_source > 0
        is_unusual = (percentiles > 0) & has_events
        for field_index, output_index in enumerate(self._output_indices[: len(self._fields)]):
            field_effect = code_effects[:, field_index]
            is_unexplained = summed_effects[:, field_index] < MIN_EXPLAINED_EFFECT_FRACTION * field_effect
            is_unexplained |= quoted_columns[:, output_index] == NO_INDEX
            is_dominant = 2 * field_effect > effects[:, output_index]
            named_fields[is_unexplained & is_unusual[:, field_index] & is_dominant, output_index] = field_index

        effects[(adverse_columns == NO_INDEX) & (named_fields == NO_INDEX)] = 0
        top_outputs = np.argsort(-effects, axis=1, kind="stable")[:, :count]
        rows, ranks = np.nonzero(np.take_along_axis(effects, top_outputs, axis=1) > self._min_effect)
        for row, output_index in zip(rows.tolist(), top_outputs[rows, ranks].tolist(), strict=True):
            field_index = named_fields[row, output_index]
            column_index = quoted_columns[row, output_index]
            if field_index != NO_INDEX:
                text = self._describe_unusual_field(field_index, percentiles[row, field_index])
            elif column_index == NO_INDEX:
                text = self._describe_field_of(self._columns[adverse_columns[row, output_index]])
            else:
                text = self._describe_column(features, row, column_index, float(values[row, column_index]))
            code = self._output_codes[output_index]
            sentence = self._wording[code].render(text) if code in self._wording else text.detail
            is_event_reason = field_index != NO_INDEX or self._columns[adverse_columns[row, output_index]].source
            if is_event_reason and self._max_events and features[MatrixName.EVENT_COUNTS][row] >= self._max_events:
                sentence += f" This scorer reads only the latest {self._max_events:,} events."
            yield row, Reason(code, sentence, effects.item(row, output_index))

    def _correct_field_effects(
        self, features: FeatureMatrixCache, outcome: int, code_effects: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Apply `FieldEffects` to `code_effects`, shape [sample_count, code_count].

        Returns:
            The corrected effects, and the highest of `PERCENTILES` that each field's effect exceeds in the reference
            population, or 0 if it exceeds none. The latter has shape [sample_count, field_count].
        """
        corrected = code_effects.copy()
        fields = slice(len(self._fields))
        if self._field_effects is None:
            return corrected, code_effects[:, fields]
        corrected[:, fields] += self._field_effects.compute_corrections(
            self._ensemble, features, code_effects[:, fields], outcome
        )
        exceeds_percentile = corrected[:, None, fields] > self._field_effects.percentile_values[outcome]
        return corrected, (exceeds_percentile * PERCENTILES[:, None]).max(axis=1)

    def _describe_unusual_field(self, field_index: int, percentile: int) -> ReasonText:
        source, description = self._fields[field_index]
        detail = (
            f"In {source}, {description} raised the {self._score_name} more than for {percentile}% of "
            f"{self._population_name}."
        )
        return ReasonText(detail, f"{percentile}%", "50%")

    def _describe_field_of(self, column: AggregateColumn) -> ReasonText:
        """Name the field of `column` without quoting a value."""
        description = f"the pattern of {column.field.removeprefix(f'{column.source}.')}"
        if column.field in self._activity_codes:
            description = "the timing of the events"
        detail = (
            f"In {column.source}, {description} raised the {self._score_name} above that of {self._population_name}."
        )
        return ReasonText(detail, "above average", "average")

    def _describe_column(self, features: FeatureMatrixCache, row: int, column_index: int, value: float) -> ReasonText:
        column = self._columns[column_index]
        subject = f"In {column.source}, the {column.description}" if column.source else column.description
        if column.unit == FeatureUnit.FLAG:
            value_text = "yes"
            if not column.source:  # Only a value that several users share has a column, so this is not free text.
                value_text = str(features[RAW_TEXT_INPUT][row, self._raw_text_indices[column_index]])
                subject = f"{subject} is {value_text}"
            rate_text = format_value(self._explainer.reference_flag_rates[column_index], FeatureUnit.SHARE)
            return ReasonText(f"{subject}, as for {rate_text} of {self._population_name}.", value_text, rate_text)

        reference_value = self._explainer.reference_values[column_index]
        reference_text = format_value(reference_value, column.unit)
        value_text = format_value(value, column.unit)
        if value_text == reference_text and not column.source and not np.isnan(value):
            value_text = f"{value:,.7g}"
        detail = f"{subject} was {value_text}"
        if not np.isnan(reference_value):
            detail += f", against a median of {reference_text} for {self._population_name}"
        return ReasonText(f"{detail}.", value_text, reference_text)


def build_reason_columns(reasons: list[list[Reason]], count: int) -> dict[str, pa.Array]:
    """Return the columns `reason_N`, `reason_N_code` and `reason_N_effect` for N from 1 to `count`.

    They are null for a sample with fewer than N reasons.
    """
    columns = {}
    for rank in range(count):
        ranked = [sample_reasons[rank] if rank < len(sample_reasons) else None for sample_reasons in reasons]
        name = f"reason_{rank + 1}"
        columns[name] = pa.array([reason and reason.reason for reason in ranked], pa.string())
        columns[f"{name}_code"] = pa.array([reason and reason.code for reason in ranked], pa.string())
        columns[f"{name}_effect"] = pa.array([reason and reason.effect for reason in ranked], pa.float64())
    return columns


def _describe_user_columns(user_columns: UserFeatureSpecs) -> tuple[list[AggregateColumn], list[int]]:
    """Describe each encoded column of the user's inputs as an aggregate without a source.

    Returns:
        The descriptions, in which the indicators of categories and special codes are flags, and for each the index of
        the table column that it encodes.
    """
    table_columns = [
        (name, specs[name], encoded)
        for specs in user_columns.values()
        for name, encoded in get_column_slices(specs).items()
    ]
    columns = []
    text_indices = []
    for text_index, (name, spec, encoded) in enumerate(table_columns):
        for offset in range(encoded.stop - encoded.start):
            unit = FeatureUnit.NUMBER if is_numeric(spec) and offset == 0 else FeatureUnit.FLAG
            columns.append(
                AggregateColumn(
                    name, source="", field=name, secondary_field=None, description=name, unit=unit, is_conditional=False
                )
            )
            text_indices.append(text_index)
    return columns, text_indices
