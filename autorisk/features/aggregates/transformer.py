"""The fitted transformer from event histories to a matrix of named aggregates."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file
from scipy.special import ndtri

from autorisk.data.dataset import Dataset
from autorisk.data.event_store import EventStore
from autorisk.data.point_in_time import EventSequences, gather_sample_sequences
from autorisk.errors import InputError
from autorisk.features.aggregates.columns import AggregateColumn, assign_column_names
from autorisk.features.aggregates.compute import compute_aggregates
from autorisk.features.aggregates.plan import AggregatePlan
from autorisk.features.aggregates.planner import fit_plan
from autorisk.features.aggregates.windows import WindowSettings
from autorisk.features.source_events import split_events_by_source
from autorisk.migrations.aggregates import migrate_aggregates
from autorisk.utils.array_io import save_arrays
from autorisk.utils.concurrency import thread_map
from autorisk.utils.rounding import round_array_significant
from autorisk.utils.serialization import read_json, write_json

MAX_COLUMNS = 1200
_MAX_FIT_SAMPLES = 3000
# The plan is fitted on one chunk of samples, which is extended if its histories are so long that it has only a few.
_MIN_PLAN_SAMPLES = 100
_MAX_PLAN_EVENTS_PER_SAMPLE = 50_000
# Chunks are small enough for their arrays to stay in the CPU cache.
_SAMPLE_CHUNK_SIZE = 2000
_EVENT_CHUNK_SIZE = 100_000
_NORMAL_SCORE_CHUNK_SIZE = 128
_BIN_EDGE_PROBABILITIES = np.array([1, 3, 7, 13, 21, 30, 40, 50, 60, 70, 79, 87, 93, 97, 99]) / 100
_METADATA_FILENAME = "aggregates.json"
_ARRAYS_FILENAME = "aggregates.safetensors"


@dataclass
class AggregateTransformer:
    """Computes the selected aggregates, and maps them to normal scores by quantile binning.

    Attributes:
        plan: The candidate statistics.
        columns: The selected columns, in output order.
        bin_edges: Training quantiles, shape [edge_count, column_count]. They are rounded, so that no individual's
            value is stored.
        normal_scores: The normal score of each bin, shape [column_count, edge_count + 1].
        max_events: The number of each sample's latest events that the transformer was fitted on and must be given, or
            None for the whole history within `lookback`.
        matched_exclusions: After `fit`, the patterns of `scorer.exclude` that matched a candidate column. Not stored.
    """

    plan: AggregatePlan
    columns: list[AggregateColumn]
    bin_edges: np.ndarray
    normal_scores: np.ndarray
    max_events: int | None = None
    matched_exclusions: frozenset[str] = frozenset()
    _column_indices: np.ndarray | None = field(default=None, init=False, repr=False)

    @classmethod
    def fit(cls, dataset: Dataset, training_mask: np.ndarray) -> Self:
        """Fit on a random subset of the training samples. No labels are read.

        Args:
            dataset: The samples and their events. `scorer.windows` and `scorer.exclude` of its config apply.
            training_mask: The samples that may be used, shape [sample_count].

        Raises:
            InputError: If `scorer.exclude` matches every aggregate.
        """
        store = dataset.store
        config = dataset.config
        sample_indices = np.random.default_rng(0).permutation(np.flatnonzero(training_mask))[:_MAX_FIT_SAMPLES]
        subset = dataset.select(sample_indices)
        plan_sequences = _gather_plan_sequences(subset)
        plan = fit_plan(
            split_events_by_source(store, plan_sequences),
            time_columns={name: source.time for name, source in config.sources.items()},
            windows=WindowSettings.from_config(config),
        )
        columns = compute_aggregates(plan, store, plan_sequences.slice_sequences(0, 1)).build_columns()
        chunks = _split_chunks(subset.iter_sequences())
        matrix = np.concatenate([compute_aggregates(plan, store, chunk).build_matrix() for chunk in chunks])
        selected_indices = _select_columns(matrix, columns, config.scorer.exclude)
        bin_edges, normal_scores = _fit_normal_scores(matrix[:, selected_indices])
        selected_columns = assign_column_names(columns[index] for index in selected_indices)
        matched_exclusions = frozenset(
            pattern for pattern in config.scorer.exclude if any(column.is_excluded_by(pattern) for column in columns)
        )
        return cls(plan, selected_columns, bin_edges, normal_scores, matched_exclusions=matched_exclusions)

    def transform(self, store: EventStore, sequence_chunks: Iterable[EventSequences]) -> np.ndarray:
        """Return float32 aggregates of shape [sequence_count, column_count], with NaN where one is undefined."""

        def transform_chunk(sequences: EventSequences) -> np.ndarray:
            builder = compute_aggregates(self.plan, store, sequences)
            if self._column_indices is None:
                # Columns are matched by key, so adding statistics does not invalidate stored transformers.
                indices = {(column.field, column.key): index for index, column in enumerate(builder.build_columns())}
                self._column_indices = np.array([indices[column.field, column.key] for column in self.columns])
            return builder.build_matrix(self._column_indices)

        return np.concatenate(list(thread_map(transform_chunk, _split_chunks(sequence_chunks))))

    def compute_normal_scores(self, matrix: np.ndarray) -> np.ndarray:
        """Map each column of a `transform` result to an approximately standard normal variable, and NaN to 0."""
        scores = np.empty_like(matrix)

        def fill_chunk(start: int) -> None:
            rows = slice(start, start + _NORMAL_SCORE_CHUNK_SIZE)
            flat_bins = _compute_bin_indices(matrix[rows], self.bin_edges) + self._bin_offsets
            np.multiply(self.normal_scores.take(flat_bins), ~np.isnan(matrix[rows]), out=scores[rows])

        list(thread_map(fill_chunk, range(0, len(matrix), _NORMAL_SCORE_CHUNK_SIZE)))
        return scores

    @cached_property
    def _bin_offsets(self) -> np.ndarray:
        """The index of each column's first bin in the flattened `normal_scores`."""
        return np.arange(len(self.columns)) * self.normal_scores.shape[1]

    def save(self, directory: Path) -> None:
        """Write aggregates.json and aggregates.safetensors into a scorer's directory."""
        columns = [column.to_state() for column in self.columns]
        metadata = {"plan": self.plan.to_state(), "columns": columns, "max_events": self.max_events}
        write_json(directory / _METADATA_FILENAME, metadata)
        save_arrays(directory / _ARRAYS_FILENAME, {"edges": self.bin_edges, "normal_scores": self.normal_scores})

    @classmethod
    def load(cls, directory: Path, format_version: int, model_max_events: int) -> Self | None:
        """Read the files of `save`. Return None if the scorer has no aggregates.

        Args:
            directory: The scorer's directory.
            format_version: The scorer's format.
            model_max_events: `model.max_events` of the scorer's model, which the migration may need.
        """
        if not (directory / _METADATA_FILENAME).exists():
            return None
        metadata = migrate_aggregates(read_json(directory / _METADATA_FILENAME), format_version, model_max_events)
        arrays = load_file(directory / _ARRAYS_FILENAME)
        columns = assign_column_names(map(AggregateColumn.from_state, metadata["columns"]))
        plan = AggregatePlan.from_state(metadata["plan"])
        return cls(plan, columns, arrays["edges"], arrays["normal_scores"], metadata["max_events"])


def compute_column_quantiles(matrix: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return nearest-rank quantiles of each column, ignoring NaN.

    Returns:
        Shape [len(probabilities), column_count]. A column without values gives NaN.
    """
    valid_counts = (~np.isnan(matrix)).sum(axis=0)
    positions = probabilities[:, None] * np.maximum(valid_counts - 1, 0)
    return np.take_along_axis(np.sort(matrix, axis=0), positions.round().astype(np.int64), axis=0)


def _gather_plan_sequences(dataset: Dataset) -> EventSequences:
    sequences = next(dataset.iter_sequences(_MAX_PLAN_EVENTS_PER_SAMPLE))
    if len(sequences.user_indices) >= min(_MIN_PLAN_SAMPLES, len(dataset.samples)):
        return sequences
    subset = dataset.select(slice(_MIN_PLAN_SAMPLES))
    cutoff_times = subset.samples.cutoff_times
    return gather_sample_sequences(dataset.store, subset.user_indices, cutoff_times, _MAX_PLAN_EVENTS_PER_SAMPLE)


def _split_chunks(sequence_chunks: Iterable[EventSequences]) -> Iterator[EventSequences]:
    """Split the chunks further, to about `_EVENT_CHUNK_SIZE` events and at most `_SAMPLE_CHUNK_SIZE` samples."""
    for sequences in sequence_chunks:
        sample_count = len(sequences.user_indices)
        event_count = max(len(sequences.row_indices), 1)
        chunk_size = int(np.clip(_EVENT_CHUNK_SIZE * sample_count // event_count, 1, _SAMPLE_CHUNK_SIZE))
        for start in range(0, sample_count, chunk_size):
            yield sequences.slice_sequences(start, start + chunk_size)


def _select_columns(matrix: np.ndarray, columns: list[AggregateColumn], excluded_patterns: list[str]) -> list[int]:
    """Return the ascending indices of at least one and at most `MAX_COLUMNS` columns.

    A column is dropped if it is constant, if it ranks the samples as a preceding column of its field does, or if a
    pattern excludes it. So an excluded column is not replaced by an equivalent one.
    """
    is_allowed = [not any(map(column.is_excluded_by, excluded_patterns)) for column in columns]
    if not any(is_allowed):
        raise InputError("scorer.exclude: matches every aggregate; remove a pattern or make it more specific")
    index_by_ranking: dict[tuple[str, bytes], int] = {}
    for index, (column, values) in enumerate(zip(columns, matrix.T, strict=True)):
        distinct_values, ranks = np.unique(values, return_inverse=True)
        if len(distinct_values) > 1:
            index_by_ranking.setdefault((column.field, ranks.tobytes()), index)
    index_by_key = {
        (columns[index].field, columns[index].key): index for index in index_by_ranking.values() if is_allowed[index]
    }

    # Round-robin over the fields, so that the limit drops the last columns of the fields that have the most.
    position_in_field = {}
    field_column_counts = Counter[str]()
    for index in index_by_key.values():
        field_column_counts[columns[index].field] += 1
        position_in_field[index] = field_column_counts[columns[index].field]
    selected_indices = sorted(position_in_field, key=position_in_field.__getitem__)[:MAX_COLUMNS]
    return sorted(selected_indices) or [is_allowed.index(True)]


def _fit_normal_scores(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the bin edges, and for each bin the standard normal quantile of its mid-rank, centered by column."""
    quantiles = compute_column_quantiles(matrix, _BIN_EDGE_PROBABILITIES)
    # Rounded upwards, so that values tied with a quantile stay below its edge.
    bin_edges = round_array_significant(quantiles + 5e-5 * np.abs(quantiles), 4).astype(np.float32)
    bin_indices = _compute_bin_indices(matrix, bin_edges)
    is_valid = ~np.isnan(matrix)
    counts = np.stack([((bin_indices == index) & is_valid).sum(axis=0) for index in range(len(bin_edges) + 1)], axis=1)
    valid_counts = counts.sum(axis=1, keepdims=True)
    mid_ranks = (counts.cumsum(axis=1) - counts / 2 + 0.5) / (valid_counts + 1)
    scores = ndtri(mid_ranks.clip(0.005, 0.995))
    scores -= (scores * counts).sum(axis=1, keepdims=True) / valid_counts.clip(1)
    return bin_edges, scores.astype(np.float32)


def _compute_bin_indices(matrix: np.ndarray, bin_edges: np.ndarray) -> np.ndarray:
    return (matrix > bin_edges[:, None]).view(np.uint8).sum(axis=0, dtype=np.uint8)
