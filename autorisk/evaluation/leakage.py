"""Univariate leakage detection: an input that alone nearly determines the label was probably recorded after it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from autorisk.data.dataset import Dataset
from autorisk.data.labels import Labels
from autorisk.data.point_in_time import gather_sample_sequences
from autorisk.estimators.metrics import compute_auc, compute_spearman
from autorisk.features.user_features import ColumnSpec, UserFeatureSpecs, get_column_slices, is_numeric
from autorisk.utils.array_io import take_rows
from autorisk.utils.frequencies import find_top_values

_MIN_LEAK_AUC = 0.95
_MIN_LEAK_CORRELATION = 0.98
# An input also leaks if it finds much of the minority class with almost no false positives, as a loss amount does.
_MIN_LEAK_RECALL = 0.5
_MIN_LEAK_PRECISION = 0.99
_MIN_LEAK_TRUE_POSITIVES = 30
_MIN_USERS_PER_CLASS = 10  # With fewer, one of many inputs separates the classes by chance.
_MAX_SAMPLES = 20_000
_MAX_EVENTS_PER_SOURCE = 50
_MAX_CLASSES = 10
_TARGET_ENCODING_FOLD_COUNT = 5


@dataclass(frozen=True)
class UnivariateScore:
    """How well one input predicts the target alone.

    Attributes:
        name: A column of the samples, `SOURCE.FIELD`, or `SOURCE` for the count and recency of its events.
        value: The highest one-vs-rest AUC, or the absolute Spearman correlation for a numeric target.
        is_leak: Whether the input nearly determines the label.
    """

    name: str
    value: float
    is_leak: bool


class MatrixLookup(Protocol):
    """Feature matrices by role (`baseline` or `features`), each with one row for each sample."""

    def __getitem__(self, role: Any, /) -> Any: ...


class _CandidateScore(NamedTuple):
    """The result for one numeric encoding of an input."""

    value: float
    is_leak: bool


@dataclass(frozen=True)
class _UnivariateScorer:
    """Scores encodings of one input against the labels of a subsample.

    Attributes:
        targets: Shape [row_count, column_count]: one indicator column for each class, or the numeric target.
        weights: Sample weights with a mean of 1, shape [row_count].
        clusters: User or group of each row, shape [row_count].
        is_regression: Whether the target is numeric.
    """

    targets: np.ndarray
    weights: np.ndarray
    clusters: np.ndarray
    is_regression: bool

    def score_numbers(self, values: np.ndarray) -> Iterator[_CandidateScore]:
        """Score `values` in both directions, with missing values ranked lowest and then highest."""
        is_missing = np.isnan(values)
        fill_values = (-np.inf, np.inf) if is_missing.any() else (0,)
        for fill_value in fill_values:
            for target in self.targets.T:
                yield self._score_candidate(np.where(is_missing, fill_value, values), target, allow_reversal=True)

    def score_categories(self, categories: np.ndarray, row_indices: np.ndarray) -> Iterator[_CandidateScore]:
        """Score a categorical input by out-of-fold target encoding, with folds by user.

        Args:
            categories: Category index of each event, shape [event_count].
            row_indices: Row of each event, ascending. The events of one row are in time order.
        """
        fold_indices = self.clusters[row_indices] % _TARGET_ENCODING_FOLD_COUNT
        category_count = int(categories.max(initial=0)) + 1
        bin_indices = categories * _TARGET_ENCODING_FOLD_COUNT + fold_indices

        def sum_other_folds(values: np.ndarray, offset: int = 0) -> np.ndarray:
            """Return `offset` plus the sum of `values` outside each fold, shape [category_count, fold_count]."""
            bin_sums = np.bincount(bin_indices, values, category_count * _TARGET_ENCODING_FOLD_COUNT)
            sums = bin_sums.reshape(category_count, _TARGET_ENCODING_FOLD_COUNT)
            return offset + sums.sum(axis=1, keepdims=True) - sums

        event_weights = self.weights[row_indices]
        smoothed_weight_sums = sum_other_folds(event_weights, offset=1)
        for target in self.targets.T:
            residuals = (target - np.average(target, weights=self.weights))[row_indices] * event_weights
            encodings = (sum_other_folds(residuals) / smoothed_weight_sums)[categories, fold_indices]
            for summary in _summarize_by_row(encodings, row_indices, len(target)):
                yield self._score_candidate(np.nan_to_num(summary), target, allow_reversal=False)

    def _score_candidate(self, scores: np.ndarray, target: np.ndarray, allow_reversal: bool) -> _CandidateScore:
        if self.is_regression:
            correlation = float(compute_spearman(scores, target, self.weights[:, None])[0])
            if allow_reversal:
                correlation = abs(correlation)
            has_enough_rows = len(target) >= 2 * _MIN_USERS_PER_CLASS
            return _CandidateScore(correlation, has_enough_rows and correlation >= _MIN_LEAK_CORRELATION)

        auc = compute_auc(target.astype(np.int64), np.column_stack([-scores, scores]), self.weights)
        if allow_reversal and auc < 0.5:
            auc = 1 - auc
            scores = -scores
        minority_class = 1 if target.mean() <= 0.5 else 0
        is_minority = target == minority_class
        if len(np.unique(self.clusters[is_minority])) < _MIN_USERS_PER_CLASS:
            return _CandidateScore(auc, is_leak=False)
        minority_scores = scores if minority_class == 1 else -scores
        return _CandidateScore(auc, auc >= _MIN_LEAK_AUC or _has_precise_threshold(minority_scores, is_minority))


def compute_univariate_scores(
    dataset: Dataset,
    user_columns: UserFeatureSpecs,
    matrices: MatrixLookup,
    labels: Labels,
    sample_mask: np.ndarray,
    include_events: bool = True,
) -> list[UnivariateScore]:
    """Score the baseline, each feature, each field and each source as the only predictor of `labels`.

    Args:
        dataset: The samples and their events.
        user_columns: The encodings of the user's columns, by role.
        matrices: The matrix of each role in `user_columns`.
        labels: The target.
        sample_mask: The samples to use, shape [sample_count]. Unlabeled ones are ignored, and many are subsampled.
        include_events: Whether to score the sources and their fields, in addition to the user's columns.

    Returns:
        One score for each input, or an empty list if the label is constant.
    """
    sample_mask = sample_mask & labels.labeled_mask
    sample_indices = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(sample_mask))[:_MAX_SAMPLES])
    if len(np.unique(labels.y[sample_indices])) < 2:
        return []
    weights = dataset.samples.get_weights(sample_mask)[sample_indices]
    scorer = _UnivariateScorer(
        targets=_build_target_matrix(labels, sample_indices),
        weights=weights / weights.mean(),
        clusters=dataset.samples.compute_clusters()[sample_indices],
        is_regression=labels.is_regression,
    )

    candidates_by_input = {
        name: list(_score_column(scorer, matrices[role][sample_indices, column_slice], specs[name]))
        for role, specs in user_columns.items()
        for name, column_slice in get_column_slices(specs).items()
    }
    if include_events:
        candidates_by_input |= _score_events(scorer, dataset.select(sample_indices))
    target_configs = dataset.config.samples.targets if dataset.config.samples else []
    if any(target.source for target in target_configs if target.name == labels.name):
        # Past activity predicts a label derived from future activity. That is no leak: the cutoff separates the two.
        for source in dataset.store.sources:
            candidates_by_input.pop(source.fitted.name, None)
    return [
        UnivariateScore(
            name=name,
            value=max(candidate.value for candidate in candidates),
            is_leak=any(candidate.is_leak for candidate in candidates),
        )
        for name, candidates in candidates_by_input.items()
    ]


def _build_target_matrix(labels: Labels, sample_indices: np.ndarray) -> np.ndarray:
    """Return the numeric target, or indicators of the positive class or of the most frequent classes."""
    if labels.values is not None:
        return labels.values[sample_indices, None]
    y = labels.class_indices[sample_indices]
    classes, counts = np.unique(y, return_counts=True)
    scored_classes = classes[1:] if len(classes) == 2 else classes[find_top_values(counts, _MAX_CLASSES)]
    return (y[:, None] == scored_classes).astype(np.float64)


def _score_column(scorer: _UnivariateScorer, matrix: np.ndarray, spec: ColumnSpec) -> Iterator[_CandidateScore]:
    """Score the encoded column of the samples: its number, and its categories or special codes."""
    indicators = matrix
    if is_numeric(spec):
        yield from scorer.score_numbers(matrix[:, 0])
        indicators = matrix[:, 1:]
    if indicators.shape[1]:
        categories = np.where(indicators.any(axis=1), 1 + indicators.argmax(axis=1), 0)
        yield from scorer.score_categories(categories, np.arange(len(matrix)))


def _score_events(scorer: _UnivariateScorer, dataset: Dataset) -> dict[str, list[_CandidateScore]]:
    """Score simple summaries of each source and field over every sample's most recent events."""
    samples = dataset.samples
    sources = dataset.store.sources
    max_events = _MAX_EVENTS_PER_SOURCE * len(sources)
    sequences = gather_sample_sequences(dataset.store, dataset.user_indices, samples.cutoff_times, max_events)

    def score_summaries(summaries: list[np.ndarray]) -> list[_CandidateScore]:
        return [candidate for summary in summaries for candidate in scorer.score_numbers(summary)]

    candidates_by_input = {}
    for source_index, source in enumerate(sources):
        source_mask = sequences.source_indices == source_index
        event_rows = sequences.row_indices[source_mask]
        sample_indices = sequences.sequence_indices[source_mask]
        summaries = [np.bincount(sample_indices, minlength=len(samples)).astype(np.float64)]
        if source.read_options.has_time:
            origins = 0 if samples.as_of is None else samples.as_of[sample_indices]
            relative_times = (source.time[event_rows] - origins).astype(np.float64)
            last_times, *_ = _summarize_by_row(relative_times, sample_indices, len(samples))
            summaries.append(last_times)
        candidates_by_input[source.fitted.name] = score_summaries(summaries)

        for field in source.fitted.declared_fields:
            values = take_rows(source.values[field.name], event_rows)
            if field.plugin.reads == "time":
                values = values.cast(pa.int64())
            if field.plugin.reads in ("number", "time"):
                numbers = values.to_numpy(zero_copy_only=False).astype(np.float64)
                candidates = score_summaries(_summarize_by_row(numbers, sample_indices, len(samples)))
            else:
                categories = values.dictionary_encode(null_encoding="encode").indices.to_numpy().astype(np.int64)
                candidates = list(scorer.score_categories(categories, sample_indices))
            candidates_by_input[f"{source.fitted.name}.{field.name}"] = candidates
    return candidates_by_input


def _summarize_by_row(values: np.ndarray, row_indices: np.ndarray, row_count: int) -> list[np.ndarray]:
    """Return the last, mean, minimum and maximum value of each row; NaN for a row without values.

    `row_indices` is ascending. If no row has several values, the four are equal and only the first is returned.
    """
    is_valid = ~np.isnan(values)
    values = values[is_valid]
    nonempty_rows, starts, counts = np.unique(row_indices[is_valid], return_index=True, return_counts=True)
    statistics = [values[starts + counts - 1]]
    if len(nonempty_rows) < len(values):
        statistics += [
            np.add.reduceat(values, starts) / counts,
            np.minimum.reduceat(values, starts),
            np.maximum.reduceat(values, starts),
        ]
    summaries = np.full((len(statistics), row_count), np.nan)
    summaries[:, nonempty_rows] = statistics
    return list(summaries)


def _has_precise_threshold(scores: np.ndarray, is_minority: np.ndarray) -> bool:
    """Test the precision for the minority class at the threshold whose recall is `_MIN_LEAK_RECALL`."""
    threshold = np.quantile(scores[is_minority], 1 - _MIN_LEAK_RECALL, method="lower")
    is_true_positive = is_minority[scores >= threshold]
    return bool(is_true_positive.sum() >= _MIN_LEAK_TRUE_POSITIVES and is_true_positive.mean() >= _MIN_LEAK_PRECISION)
