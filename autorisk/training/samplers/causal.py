"""Batches for a causal model: whole histories, each of which is read out at a few random cutoffs.

The host only selects events, cutoffs and windows. The model's device computes the decayed counts and the forecast
targets. An epoch visits every user once, in a seeded order.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from autorisk.batch import Batch, ForecastWindows
from autorisk.clock import MAX_TIMESTAMP
from autorisk.config import Config
from autorisk.data.event_store import DiskEventStore, EventStore
from autorisk.data.point_in_time import CutoffTimes, EventSequences, gather_sequences
from autorisk.model.inputs.temporal_features import FeatureCache, TemporalFeaturizer, get_training_end_time
from autorisk.model.inputs.tiling import count_tiles, find_slot_starts
from autorisk.plugins import Task
from autorisk.training.samplers.base import BatchSampler, SampledUsers
from autorisk.training.scaling import choose_batch_slots
from autorisk.training.splits import PretrainingLabels
from autorisk.utils.devices import select_device
from autorisk.utils.ragged import compute_offsets, concatenate_ranges, search_sorted_ranges

_EVENTS_PER_CUTOFF = 16  # A read-out costs about as much as encoding ten events.
_MAX_PILOT_USERS = 500
_SIZES_PER_DOUBLING = 8
# Each pair needs one more read-out and a row of a square matrix of logits, so only some users of a batch are split.
_PAIRED_FRACTION = 0.125
_MIN_PAIRS = 32
_MAX_PAIRS = 1024


class _Histories(NamedTuple):
    """The events and the cutoffs of the users of one batch."""

    events: EventSequences  # One sequence for each user, which also holds the events after the cutoffs.
    known_times: np.ndarray  # For each event; see `_compute_prefix_known_times`.
    cutoffs: CutoffTimes
    visible_until: np.ndarray  # [user_count]; the end of each history, which no forecast window may cross.


class CausalSampler(BatchSampler):
    """Samples cutoffs in proportion to the length of each history.

    Half of the cutoffs directly follow an event. The others are uniform in time, so that inactive periods are covered
    too. For a paired task, the events after a user's last cutoff form a second sequence.

    Args:
        featurizer: The model's fitted temporal featurizer.
        seen_until: The first result of `compute_seen_until`.
        feature_cache: Precomputed event features. See `BatchSampler` for the other arguments.
    """

    def __init__(
        self,
        store: DiskEventStore,
        user_indices: np.ndarray,
        config: Config,
        tasks: list[Task],
        stream: int,
        labels: PretrainingLabels | None,
        featurizer: TemporalFeaturizer,
        seen_until: np.ndarray,
        feature_cache: FeatureCache | None = None,
    ) -> None:
        super().__init__(store, user_indices, config, tasks, stream, labels)
        self._featurizer = featurizer
        self._seen_until = seen_until
        self._feature_cache = feature_cache
        self._training_end_time = get_training_end_time(store.schema)
        self._max_cutoff_count = max(task.cut_offs for task in tasks)
        self._needs_forecast_windows = any(task.causal for task in tasks)
        self._get_epoch_plan = lru_cache(maxsize=2)(self._plan_epoch)

        # A pilot sample measures how many of a user's stored events are sampled, and how many slots they take.
        rng = np.random.default_rng(self._seed)
        lengths = np.minimum(store.training_event_counts[user_indices].sum(axis=1), self._max_events)
        pilot = self._sample_histories(self._mix_in_labeled_samples(user_indices[:_MAX_PILOT_USERS], rng), rng).events
        stored_count = max(1, lengths[:_MAX_PILOT_USERS].sum())
        slots_per_event = find_slot_starts(pilot, featurizer.tiling).sum() / stored_count
        tile_size = featurizer.tile_size
        user_slots = np.ceil(lengths * slots_per_event / tile_size).clip(1).astype(np.int64) * tile_size
        device_type = select_device(config.train.device).type
        batch_slots = config.train.batch_events or choose_batch_slots(user_slots.sum(), len(user_slots), device_type)

        # A batch is the users whose cumulative cost starts within one multiple of `_batch_cost`.
        self._batch_cost = self._batch_users or batch_slots
        self._user_costs = np.ones_like(user_slots) if self._batch_users else np.minimum(user_slots, batch_slots)
        self.batches_per_epoch = max(1, int(self._user_costs.sum() // self._batch_cost))
        self.slots_per_batch = user_slots.sum() / self.batches_per_epoch
        sampled_event_count = lengths.sum() * len(pilot.row_indices) / stored_count
        self.events_per_batch = max(1.0, float(sampled_event_count) / self.batches_per_epoch)
        max_length = min(self._max_events, store.training_event_counts.sum(axis=1).max())
        self.max_sequence_tiles = int(count_tiles(max_length, tile_size)) + len(store.sources) - 1

    def _plan_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the users in the order of this epoch, and the offsets of its batches among them."""
        order = np.random.default_rng([*self._seed, epoch, 0, 1]).permutation(len(self._user_indices))
        costs = self._user_costs[order]
        boundaries = np.arange(self.batches_per_epoch + 1) * costs.sum() // int(self.batches_per_epoch)
        return self._user_indices[order], np.searchsorted(costs.cumsum() - costs, boundaries)

    def _sample_batch(self, batch_index: int, rng: np.random.Generator) -> tuple[Batch, np.ndarray]:
        epoch, position = divmod(batch_index, int(self.batches_per_epoch))
        user_order, offsets = self._get_epoch_plan(epoch)
        users = self._mix_in_labeled_samples(user_order[offsets[position] : offsets[position + 1]], rng)
        histories = self._sample_histories(users, rng)
        pair_count = self._count_pairs(len(users.user_indices))
        sequences, cutoffs, event_order = _split_into_pairs(histories, pair_count)
        batch = self._featurizer.collate(
            self._store, sequences, None, _SIZES_PER_DOUBLING, cutoffs, self._feature_cache
        )
        assert batch.cut_offs
        batch = batch._replace(
            cut_offs=batch.cut_offs._replace(max_cutoffs_per_sequence=self._max_cutoff_count), pair_count=pair_count
        )
        history_indices = _get_history_indices(len(users.user_indices), pair_count)
        if self._needs_forecast_windows:
            windows = self._locate_windows(histories, batch, sequences, history_indices, event_order)
            batch = batch._replace(forecast_windows=windows)
        return batch, users.class_indices[history_indices]

    def _count_pairs(self, user_count: int) -> int:
        if not self._has_paired_task:
            return 0
        if not all(task.supports_unpaired_sequences for task in self._tasks if task.paired):
            return user_count
        return min(user_count, max(_MIN_PAIRS, math.ceil(_PAIRED_FRACTION * user_count)), _MAX_PAIRS)

    def _sample_histories(self, users: SampledUsers, rng: np.random.Generator) -> _Histories:
        store = self._store
        has_time = self._has_time
        user_indices, label_times, _ = users
        source_cutoffs = self._sample_source_cutoffs(user_indices, self._max_events, rng)
        time_limits = np.minimum(self._seen_until[user_indices], label_times)
        source_cutoffs[:, has_time] = np.minimum(source_cutoffs[:, has_time], time_limits[:, None])
        visible_until = source_cutoffs[:, has_time].min(axis=1, initial=self._training_end_time)
        events = gather_sequences(store, user_indices, source_cutoffs, self._max_events)
        known_times = _compute_prefix_known_times(store, events)
        starts, ends = events.timeline_bounds

        cutoff_counts = (ends - starts) / _EVENTS_PER_CUTOFF + rng.random(len(starts))
        cutoff_counts = cutoff_counts.astype(np.int64).clip(1, self._max_cutoff_count)
        history_indices = np.repeat(np.arange(len(starts)), cutoff_counts)
        times = _sample_cutoff_times(
            known_times, starts[history_indices], ends[history_indices], visible_until[history_indices], rng
        )
        times = times[np.lexsort((times, history_indices))]
        last_indices = cutoff_counts.cumsum() - 1
        # A label applies to its sample's cutoff, so that must be the last one.
        last_times = np.where(label_times == MAX_TIMESTAMP, times[last_indices], label_times)
        times[last_indices] = last_times

        # A snapshot, an unordered source and a look-back are as a sample would see them at the last cutoff.
        ends_at_cutoff = has_time & ~self._featurizer.is_stream
        if ends_at_cutoff.any() or any(source.read_options.lookback for source in store.sources):
            source_cutoffs[:, ends_at_cutoff] = np.minimum(source_cutoffs[:, ends_at_cutoff], last_times[:, None])
            events = gather_sequences(store, user_indices, source_cutoffs, self._max_events, last_times)
            known_times = _compute_prefix_known_times(store, events)
            starts, ends = events.timeline_bounds

        visible_ends = search_sorted_ranges(known_times, starts[history_indices], ends[history_indices], times)
        keep_mask = (visible_ends > starts[history_indices]) & (times < np.roll(times, -1))
        keep_mask[last_indices] = True
        cutoffs = CutoffTimes(history_indices[keep_mask], times[keep_mask], visible_ends[keep_mask])
        return _Histories(events._replace(cutoff_times=last_times), known_times, cutoffs, visible_until)

    def _locate_windows(
        self,
        histories: _Histories,
        batch: Batch,
        sequences: EventSequences,
        history_indices: np.ndarray,
        event_order: np.ndarray | slice,
    ) -> ForecastWindows:
        """Return the windows around the cutoffs of `histories`. Window 0 reaches to the nearest time with events."""
        assert batch.cut_offs
        cutoff_histories, times, visible_ends = histories.cutoffs
        starts, ends = (bounds[cutoff_histories] for bounds in histories.events.timeline_bounds)
        has_next = visible_ends < ends
        known_times = histories.known_times if len(histories.known_times) else times
        next_ends = np.where(has_next, known_times.take(visible_ends, mode="clip") + 1, times)
        previous_starts = np.where(visible_ends > starts, known_times.take(visible_ends - 1, mode="clip"), times)
        horizon_ends = times[:, None] + self._featurizer.horizons
        is_observed = np.column_stack([has_next, horizon_ends <= histories.visible_until[cutoff_histories, None]])

        is_suffix = np.diff(history_indices, prepend=-1) == 0
        forecast_counts = np.bincount(cutoff_histories)
        sequence_indices = batch.layout.owner.numpy()
        is_real_tile = sequence_indices < len(history_indices)
        tile_histories = history_indices.take(sequence_indices, mode="clip")
        event_known_times = histories.known_times[event_order]
        source_count = len(self._store.sources)
        return ForecastWindows(
            cutoff_index=torch.from_numpy(np.flatnonzero(~is_suffix[batch.cut_offs.sequence_index.numpy()])),
            is_observed=torch.from_numpy(is_observed),
            future_ends=torch.from_numpy(np.column_stack([next_ends, horizon_ends])),
            past_starts=torch.from_numpy(
                np.column_stack([previous_starts, times[:, None] - self._featurizer.horizons])
            ),
            first_forecasts=torch.from_numpy((forecast_counts.cumsum() - forecast_counts)[tile_histories]),
            forecast_counts=torch.from_numpy(forecast_counts[tile_histories] * is_real_tile),
            known_times=[
                torch.from_numpy(event_known_times[sequences.find_source_events(index, source_count)])
                for index in self._featurizer.stream_indices
            ],
        )


def _get_history_indices(user_count: int, pair_count: int) -> np.ndarray:
    """Return the history of each sequence, where the first `pair_count` histories have two sequences."""
    return np.concatenate([np.repeat(np.arange(pair_count), 2), np.arange(pair_count, user_count)])


def _split_into_pairs(histories: _Histories, pair_count: int) -> tuple[EventSequences, CutoffTimes, np.ndarray | slice]:
    """Move the events after the last cutoff of each of the first `pair_count` histories into a suffix sequence.

    Returns:
        The sequences; their cutoffs, of which a suffix has one at its last event; and the index of each of their events
        in `histories.events`.
    """
    events = histories.events
    cutoff_histories, times, visible_ends = histories.cutoffs
    if not pair_count:
        return events, histories.cutoffs, slice(None)
    starts, ends = events.timeline_bounds
    split_points = visible_ends[np.searchsorted(cutoff_histories, np.arange(pair_count), "right") - 1]
    suffix_lengths = ends[:pair_count] - split_points
    sequence_indices = events.sequence_indices + np.minimum(events.sequence_indices, pair_count)
    suffix_events, _ = concatenate_ranges(split_points, suffix_lengths)
    sequence_indices[suffix_events] += 1
    history_indices = _get_history_indices(len(starts), pair_count)
    sequence_times = events.cutoff_times[history_indices]
    suffixes = 2 * np.arange(pair_count) + 1
    has_events = suffix_lengths > 0
    sequence_times[suffixes[has_events]] = events.times[ends[:pair_count][has_events] - 1]
    sequences = events._replace(
        user_indices=events.user_indices[history_indices],
        cutoff_times=sequence_times,
        sequence_indices=sequence_indices,
    )
    # Events off the timeline stay with the prefix, so they must move in front of the suffix.
    event_order = np.argsort(sequence_indices, kind="stable") if events.segments.any() else slice(None)
    sequences = sequences.take_events(event_order)

    new_starts = compute_offsets(sequences.lengths)
    prefixes = cutoff_histories + np.minimum(cutoff_histories, pair_count)
    cutoff_sequences = np.concatenate([prefixes, suffixes])
    visible_counts = np.concatenate([visible_ends - starts[cutoff_histories], suffix_lengths])
    cutoff_times = np.concatenate([times, sequence_times[suffixes]])
    order = np.argsort(cutoff_sequences, kind="stable")
    timeline_ends = new_starts[cutoff_sequences] + visible_counts
    return sequences, CutoffTimes(cutoff_sequences[order], cutoff_times[order], timeline_ends[order]), event_order


def _sample_cutoff_times(
    known_times: np.ndarray, starts: np.ndarray, ends: np.ndarray, visible_until: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return one random time for each of the timelines `known_times[start:end]`."""
    has_events = ends > starts
    if not has_events.any():
        return visible_until
    event_indices = rng.integers(starts, np.maximum(ends, starts + 1))
    post_event_times = known_times.take(event_indices, mode="clip") + 1
    min_times = np.where(has_events, known_times.take(starts, mode="clip") + 1, visible_until)
    uniform_times = min_times + (rng.random(len(starts)) * (visible_until - min_times).clip(0)).astype(np.int64)
    follows_event = (rng.random(len(starts)) < 0.5) & has_events
    return np.where(follows_event, post_event_times, uniform_times)


def _compute_prefix_known_times(store: EventStore, sequences: EventSequences) -> np.ndarray:
    """Return for each timeline event the time at which it and all preceding events of its sequence were known."""
    if not any(source.max_delay for source in store.sources):
        return sequences.times
    known_times = sequences.times.copy()
    for source_index, source in enumerate(store.sources):
        if source.read_options.has_time:
            events = sequences.find_source_events(source_index, len(store.sources))
            known_times[events] = source.known[sequences.row_indices[events]]
    sequence_indices = sequences.sequence_indices
    is_out_of_order = (known_times[1:] < known_times[:-1]) & (sequence_indices[1:] == sequence_indices[:-1])
    if not is_out_of_order.any():
        return known_times
    # A segmented cumulative maximum. It works on ranks, because a timestamp and a sequence index overflow an int64.
    distinct_times, ranks = np.unique(known_times, return_inverse=True)
    keys = sequence_indices * len(distinct_times) + ranks
    return distinct_times[np.maximum.accumulate(keys) % len(distinct_times)]
