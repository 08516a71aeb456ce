"""The inputs of a causal model: event features, slot times, and the cutoffs at which sequences are read.

The time scales are fitted on the training histories, so the same code serves histories of minutes and of years.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from autorisk.batch import TILE_SIZE, ArrayCodes, Batch, CutoffBatch, FieldBatch
from autorisk.clock import MICROSECONDS_PER_SECOND
from autorisk.data.event_store import EventStore
from autorisk.data.point_in_time import CutoffTimes, EventSequences
from autorisk.data.schema import FittedSource
from autorisk.model.inputs.collate import collate_sequences
from autorisk.model.inputs.event_features import EventFeaturizer
from autorisk.model.inputs.tiling import Tiling
from autorisk.utils.ragged import find_group_starts

_SMALL_TILE_SIZES = (8, 16)
_MAX_MEAN_SMALL_TILES = 3  # A small tile size is used if the mean history fills at most this many tiles.
_HORIZON_COUNT = 3
_DECAY_COUNT = 4  # Three half-lives, and no decay.
# The widths of the blocks that `DecayedCounts` computes.
_FEATURES_PER_COUNT_COLUMN = _DECAY_COUNT + 2
_FEATURES_PER_AMOUNT_COLUMN = 2 * _DECAY_COUNT + 4
_DEFAULT_DURATION_MICROSECONDS = float(MICROSECONDS_PER_SECOND)

type FeatureCache = dict[int, ArrayCodes]
"""By source index, `EventFeatures.to_codes` of all rows of the source."""


@dataclass
class TemporalFeaturizer:
    """The time scales of the training data, in microseconds, and the event featurizer of each source."""

    schema: list[FittedSource]
    event_featurizers: list[EventFeaturizer]
    median_span: float  # From the first event of a history to its cut-off.
    median_gap: float  # Between consecutive distinct timestamps.
    tile_size: int  # Smaller for short histories, which would otherwise be mostly padding.

    def __post_init__(self) -> None:
        span = self.median_span
        min_half_life = np.clip(self.median_gap, span / 300, span / 12)
        self.half_lives = np.append(np.geomspace(min_half_life, span / 3, _DECAY_COUNT - 1), np.inf)
        min_horizon = np.clip(1.1 * self.median_gap, span / 12, span / 4)
        max_horizon = max(0.55 * span, 2.1 * min_horizon)
        self.horizons = np.geomspace(min_horizon, max_horizon, _HORIZON_COUNT).astype(np.int64)  # Of the forecasts.
        # In an event stream, simultaneous events share a slot and are forecast. A snapshot source is not a stream.
        self.is_stream = np.array(
            [source.read_options.is_on_timeline and not source.read_options.snapshot for source in self.schema]
        )
        self.stream_indices: list[int] = np.flatnonzero(self.is_stream).tolist()
        self.tiling = Tiling(self.tile_size, self.is_stream)
        self.feature_count = sum(
            featurizer.count_column_count * _FEATURES_PER_COUNT_COLUMN
            + featurizer.amount_column_count * _FEATURES_PER_AMOUNT_COLUMN
            for featurizer in self.event_featurizers
        )

    @classmethod
    def fit(cls, store: EventStore, histories: EventSequences, min_tile_size: int) -> Self:
        """Fit the time scales and the event featurizers.

        Args:
            store: The store that `histories` refers to.
            histories: Complete training histories, whose `cutoff_times` are the ends of their training periods.
            min_tile_size: The smallest tile size that the encoder supports.
        """
        event_featurizers = [
            EventFeaturizer.fit(source, histories.take_events(histories.source_indices == index))
            for index, source in enumerate(store.sources)
        ]
        starts, ends = histories.timeline_bounds
        has_events = ends > starts
        end_times = np.minimum(histories.cutoff_times, get_training_end_time(store.schema))
        spans = end_times[has_events] - histories.times[starts[has_events]]
        continues_timeline = (histories.segments[1:] == 0) & (np.diff(histories.sequence_indices) == 0)
        gaps = np.diff(histories.times)[continues_timeline]
        median_span = max(_compute_positive_median(spans), _DEFAULT_DURATION_MICROSECONDS)

        is_slot_start = find_group_starts(histories.sequence_indices, histories.times) | (histories.segments > 0)
        mean_slot_count = np.bincount(histories.sequence_indices[is_slot_start], minlength=1).mean()
        required_size = max(min_tile_size, mean_slot_count / _MAX_MEAN_SMALL_TILES)
        tile_size = next((size for size in _SMALL_TILE_SIZES if size >= required_size), TILE_SIZE)
        return cls(store.schema, event_featurizers, median_span, _compute_positive_median(gaps), tile_size)

    def to_state(self) -> dict[str, Any]:
        """Return the fitted values as JSON."""
        return {
            "median_span": self.median_span,
            "median_gap": self.median_gap,
            "tile_size": self.tile_size,
            "sources": [featurizer.to_state() for featurizer in self.event_featurizers],
        }

    @classmethod
    def from_state(cls, schema: list[FittedSource], state: dict[str, Any]) -> Self:
        """Restore a featurizer from the result of `to_state`."""
        event_featurizers = [EventFeaturizer.from_state(source) for source in state["sources"]]
        return cls(schema, event_featurizers, state["median_span"], state["median_gap"], state["tile_size"])

    def collate(
        self,
        store: EventStore,
        sequences: EventSequences,
        tile_count: int | None,
        sizes_per_doubling: int = 4,
        cutoffs: CutoffTimes | None = None,
        feature_cache: FeatureCache | None = None,
    ) -> Batch:
        """Pack sequences into a batch for a causal model.

        `cutoffs` are the times at which the model reads the sequences; by default, each sequence's own cutoff. The
        features of a source that is not in `feature_cache` are computed here. The other arguments are those of
        `collate_sequences`.
        """
        batch = collate_sequences(store, sequences, tile_count, sizes_per_doubling, self.tiling)
        starts, ends = sequences.timeline_bounds
        sequence_indices = np.arange(len(ends))
        cutoffs = cutoffs or CutoffTimes(sequence_indices, sequences.reference_times, ends)
        event_count = len(sequences.row_indices)
        slots = np.empty(event_count + 1, np.int64)
        slots[-1] = -1  # Maps event index -1, for no event, to slot -1.
        # For each event, the first cutoff after it, or -1 if the batch has none.
        new_event_counts = np.diff(cutoffs.timeline_ends, prepend=0, append=event_count)
        next_cutoffs = np.repeat(np.append(np.arange(len(cutoffs.times)), -1), new_event_counts)
        slot_times = np.zeros(batch.layout.valid.numel(), np.float32)
        is_untimed_tile = np.zeros(len(batch.layout.owner), bool)

        sources = []
        event_features = []
        first_visible_cutoffs = []
        for index, source in enumerate(batch.sources):
            selection = sequences.find_source_events(index, len(self.schema))
            events = sequences.take_events(selection)
            source_slots = source.slot.numpy()
            slots[:-1][selection] = source_slots
            if feature_cache and index in feature_cache:
                codes = feature_cache[index].take(events.row_indices)
            else:
                codes = self.event_featurizers[index].transform(store.sources[index], events).to_codes()
            event_features.append(codes.to_tensors())
            sources.append(source._replace(context=FieldBatch(event_features[-1], False, False)))
            if not self.schema[index].read_options.is_on_timeline:
                # These events are visible at every cutoff of their sequence.
                first_cutoffs = np.searchsorted(cutoffs.sequence_indices, events.sequence_indices)
                is_untimed_tile[source_slots // self.tile_size] = True
            else:
                first_cutoffs = next_cutoffs[selection]
                start_times = sequences.times.take(starts, mode="clip") if event_count else starts
                slot_times[source_slots] = (events.times - start_times.take(events.sequence_indices)) / self.median_span
            first_visible_cutoffs.append(torch.from_numpy(first_cutoffs))

        sees_events = cutoffs.timeline_ends > starts[cutoffs.sequence_indices]
        last_event_indices = np.where(sees_events, cutoffs.timeline_ends - 1, -1)
        cutoff_counts = np.bincount(cutoffs.sequence_indices)
        cutoff_batch = CutoffBatch(
            sequence_index=torch.as_tensor(cutoffs.sequence_indices),
            time=torch.as_tensor(cutoffs.times),
            slot=torch.as_tensor(slots[last_event_indices]),
            counts=None,
            last_cutoff_index=torch.as_tensor(cutoff_counts.cumsum() - 1),
            is_untimed_tile=torch.as_tensor(is_untimed_tile),
            first_visible_cutoff=first_visible_cutoffs,
            age_counts={},
            event_features=event_features,
            max_cutoffs_per_sequence=int(cutoff_counts.max()),
        )
        layout = batch.layout._replace(time=torch.from_numpy(slot_times).view(-1, self.tile_size))
        return batch._replace(layout=layout, sources=sources, cut_offs=cutoff_batch)


def get_training_end_time(schema: list[FittedSource]) -> int:
    """Return the timestamp that follows the last training event. Later periods are unobserved, not inactive."""
    last_times = [source.last_training_time for source in schema if source.last_training_time is not None]
    return 1 + max(last_times, default=0)


def _compute_positive_median(durations: np.ndarray) -> float:
    positive_durations = durations[durations > 0]
    return float(np.median(positive_durations)) if len(positive_durations) else _DEFAULT_DURATION_MICROSECONDS
