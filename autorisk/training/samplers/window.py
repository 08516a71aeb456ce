"""Batches for a non-causal model: random windows of user histories."""

import numpy as np

from autorisk.batch import TILE_SIZE, Batch
from autorisk.clock import MAX_TIMESTAMP
from autorisk.config import Config
from autorisk.data.event_store import DiskEventStore, EventStore
from autorisk.data.point_in_time import EventSequences, gather_sequences
from autorisk.model.inputs.collate import collate_sequences
from autorisk.model.inputs.tiling import count_sequence_tiles, count_tiles, find_segments
from autorisk.plugins import Task
from autorisk.training.samplers.base import DEFAULT_BATCH_SLOTS, BatchSampler, SampledUsers
from autorisk.training.splits import PretrainingLabels
from autorisk.utils.ragged import allocate_max_min_fair, concatenate_ranges, find_group_starts

# Candidates beyond the estimated capacity of a batch, so that first-fit packing can fill it.
_CANDIDATE_TILE_FACTOR = 1.15
_EXTRA_CANDIDATE_COUNT = 8


class WindowSampler(BatchSampler):
    """Samples mostly short windows, which give Quick Thought many negatives, and a few long ones.

    With `train.batch_users`, a batch instead has that many histories of up to `model.max_events` events, in as many
    tiles as they need. See `BatchSampler` for the arguments.
    """

    def __init__(
        self,
        store: DiskEventStore,
        user_indices: np.ndarray,
        config: Config,
        tasks: list[Task],
        stream: int,
        labels: PretrainingLabels | None = None,
    ) -> None:
        super().__init__(store, user_indices, config, tasks, stream, labels)
        self._window_length = self._max_events if self._batch_users else min(config.train.window, self._max_events)
        # A paired task gets two sequences for each user: one before a split point and one after it.
        self._suffix_length = self._window_length if self._has_paired_task else 0
        self._sequences_per_user = 2 if self._suffix_length else 1
        history_lengths = store.training_event_counts[user_indices].sum(axis=1)
        mean_short_length = np.minimum(history_lengths, self._window_length + self._suffix_length).mean()
        candidate_lengths = (self._max_events // 16, self._max_events // 4, self._max_events)
        self._long_lengths = np.array([length for length in candidate_lengths if length > self._window_length])
        self._long_probability = 0.0
        if len(self._long_lengths):
            # Convert `long_share`, a fraction of the events, to a fraction of the windows.
            long_share = config.train.long_share
            mean_long_length = np.mean([np.minimum(history_lengths, length).mean() for length in self._long_lengths])
            odds = long_share / (1 - long_share) * mean_short_length / mean_long_length
            self._long_probability = odds / (1 + odds)

        self.tile_count = self._compute_tile_count(config, history_lengths)
        self.events_per_batch = float(self.tile_count * TILE_SIZE)
        if self._batch_users:
            self.events_per_batch = self._batch_users * float(mean_short_length)
        self.slots_per_batch = self.events_per_batch
        self.batches_per_epoch = float(history_lengths.sum()) / self.events_per_batch
        self.max_sequence_tiles = int(count_tiles(min(self._max_events, history_lengths.max()))) + len(store.sources)

    def _compute_tile_count(self, config: Config, history_lengths: np.ndarray) -> int:
        """Return the configured capacity, but no more than all data and no less than two users or one long window."""
        timeline_flags = [source.read_options.is_on_timeline for source in self._store.sources]
        segment_count = any(timeline_flags) + timeline_flags.count(False)  # Each segment may end in a partial tile.
        max_length = history_lengths.max()
        requested_tiles = (config.train.batch_events or DEFAULT_BATCH_SLOTS) // TILE_SIZE
        padding_tiles = self._sequences_per_user * segment_count * len(history_lengths)
        dataset_tiles = int(count_tiles(history_lengths).sum()) + padding_tiles
        short_window_tiles = int(count_tiles(min(self._window_length, max_length))) + segment_count
        min_tiles = 2 * self._sequences_per_user * short_window_tiles
        if config.train.long_share:
            long_window_tiles = int(count_tiles(min(self._max_events, max_length)) + count_tiles(self._suffix_length))
            min_tiles = max(min_tiles, long_window_tiles + 2 * segment_count)
        return max(min(requested_tiles, dataset_tiles), min_tiles)

    def _sample_batch(self, batch_index: int, rng: np.random.Generator) -> tuple[Batch, np.ndarray]:
        batch, class_indices = self._sample_windows(rng)
        return batch, np.repeat(class_indices, self._sequences_per_user, axis=0)

    def _sample_users(self, count: int, rng: np.random.Generator) -> SampledUsers:
        population_size = len(self._user_indices)
        positions = rng.choice(population_size, count, replace=count > population_size)
        return self._mix_in_labeled_samples(self._user_indices[positions], rng)

    def _sum_by_user(self, sequence_values: np.ndarray) -> np.ndarray:
        return sequence_values.reshape(-1, self._sequences_per_user).sum(axis=1)

    def _sample_windows(self, rng: np.random.Generator) -> tuple[Batch, np.ndarray]:
        """Return a collated batch, and the class indices of its users."""
        if self._batch_users:
            users = self._sample_users(self._batch_users, rng)
            sequences = self._gather_windows(users, np.full(self._batch_users, self._window_length), rng)
            return collate_sequences(self._store, sequences), users.class_indices

        users, prefix_lengths = self._sample_candidates(rng)
        sequences = self._gather_windows(users, prefix_lengths, rng)
        user_mask = select_first_fit(self._sum_by_user(count_sequence_tiles(sequences)), self.tile_count)
        sequences = sequences.filter_sequences(np.repeat(user_mask, self._sequences_per_user))
        return collate_sequences(self._store, sequences, self.tile_count), users.class_indices[user_mask]

    def _sample_candidates(self, rng: np.random.Generator) -> tuple[SampledUsers, np.ndarray]:
        """Return slightly more users than fit in a batch, and the window length of each."""
        max_count = self.tile_count // self._sequences_per_user
        users = self._sample_users(max_count, rng)
        prefix_lengths = np.full(max_count, self._window_length)
        if len(self._long_lengths):
            is_long = rng.random(max_count) < self._long_probability
            prefix_lengths = np.where(is_long, rng.choice(self._long_lengths, max_count), prefix_lengths)

        # Gathering histories dominates the cost, so the candidates are truncated by an estimate of their size.
        history_lengths = self._store.training_event_counts[users.user_indices].sum(axis=1)
        estimated_tiles = count_tiles(np.minimum(history_lengths, prefix_lengths + self._suffix_length))
        cumulative_tiles = np.cumsum(np.maximum(self._sequences_per_user, estimated_tiles))
        count = _EXTRA_CANDIDATE_COUNT + np.searchsorted(cumulative_tiles, _CANDIDATE_TILE_FACTOR * self.tile_count)
        return SampledUsers._make(column[:count] for column in users), prefix_lengths[:count]

    def _gather_windows(
        self, users: SampledUsers, prefix_lengths: np.ndarray, rng: np.random.Generator
    ) -> EventSequences:
        cutoffs = np.minimum(
            self._sample_source_cutoffs(users.user_indices, 2 * self._max_events, rng), users.cutoff_times[:, None]
        )
        histories = gather_sequences(self._store, users.user_indices, cutoffs, 2 * self._max_events)
        is_long = prefix_lengths > self._window_length
        return sample_windows(self._store, histories, prefix_lengths, self._suffix_length, is_long, rng)


def sample_windows(
    store: EventStore,
    histories: EventSequences,
    prefix_lengths: np.ndarray,
    suffix_length: int,
    is_long: np.ndarray,
    rng: np.random.Generator,
) -> EventSequences:
    """Split each segment of each history at a random point, and take a window from either side.

    Args:
        store: The store that `histories` refers to.
        histories: One sequence for each user.
        prefix_lengths: The maximum number of events before the split point, shape [history_count].
        suffix_length: The maximum number of events after it. With 0, there is one window for each history.
        is_long: Where true, the split point is late enough for a full prefix, shape [history_count].
        rng: The source of randomness.

    Returns:
        The prefix of history i as sequence 2i and its suffix as sequence 2i + 1, or only the prefixes.
    """
    _, starts, lengths = find_segments(histories)
    history_indices = histories.sequence_indices[starts]
    segment_ids = histories.segments[starts]
    length_matrix = np.zeros((len(histories.user_indices), 1 + len(store.sources)), np.int64)
    length_matrix[history_indices, segment_ids] = lengths
    prefix_counts = _allocate_to_segments(length_matrix, prefix_lengths)[history_indices, segment_ids]
    suffix_counts = _allocate_to_segments(length_matrix, suffix_length)[history_indices, segment_ids]

    if suffix_length:
        # Stay away from both ends, so that both windows are full if the segment is long enough.
        max_splits = lengths - np.maximum(1, np.minimum(suffix_counts, lengths // 3))
        reserved_counts = np.where(is_long[history_indices], max_splits, lengths // 3)
        min_splits = np.maximum(1, np.minimum(prefix_counts, reserved_counts))
        splits = rng.integers(min_splits, np.maximum(max_splits, min_splits) + 1)
        splits = _snap_to_time_boundaries(histories, starts, lengths, splits)
    else:
        splits = rng.integers(prefix_counts, lengths + 1)
    prefix_counts = np.minimum(prefix_counts, splits)
    suffix_counts = np.minimum(suffix_counts, lengths - splits)

    event_order = _shuffle_unordered_segments(store, histories, lengths, rng)
    prefix_events = event_order[concatenate_ranges(starts + splits - prefix_counts, prefix_counts)[0]]
    suffix_events = event_order[concatenate_ranges(starts + splits, suffix_counts)[0]]
    events = np.concatenate([prefix_events, suffix_events])
    windows_per_history = 2 if suffix_length else 1
    is_suffix = np.arange(len(events)) >= len(prefix_events)
    window_indices = histories.sequence_indices[events] * windows_per_history + is_suffix
    order = np.argsort(window_indices * len(event_order) + events)
    user_indices = np.repeat(histories.user_indices, windows_per_history)
    return histories.take_events(events[order])._replace(
        user_indices=user_indices,
        cutoff_times=np.full(len(user_indices), MAX_TIMESTAMP),
        sequence_indices=window_indices[order],
    )


def _allocate_to_segments(length_matrix: np.ndarray, capacity: np.ndarray | int) -> np.ndarray:
    """Divide each history's `capacity` among its segments. `length_matrix` is [history_count, segment_id_count]."""
    used_ids = np.flatnonzero(length_matrix.any(axis=0))
    allocations = np.zeros_like(length_matrix)
    allocations[:, used_ids] = allocate_max_min_fair(length_matrix[:, used_ids], capacity)
    return allocations


def _shuffle_unordered_segments(
    store: EventStore, histories: EventSequences, segment_lengths: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return event indices that are permuted within unordered segments, whose windows are then random subsets."""
    is_unordered = np.array([not source.read_options.ordered for source in store.sources])[histories.source_indices]
    event_order = np.arange(len(is_unordered))
    if is_unordered.any():
        segment_indices = np.repeat(np.arange(len(segment_lengths)), segment_lengths)[is_unordered]
        permutation = np.argsort(segment_indices + rng.random(len(segment_indices)))
        event_order[is_unordered] = event_order[is_unordered][permutation]
    return event_order


def _snap_to_time_boundaries(
    histories: EventSequences, starts: np.ndarray, lengths: np.ndarray, splits: np.ndarray
) -> np.ndarray:
    """Move each split point to a change of timestamp, if its segment has one.

    Two halves of a group of simultaneous events would be a trivial positive pair for a contrastive task.
    """
    event_count = len(histories.sequence_indices)
    is_new_time = find_group_starts(histories.sequence_indices, histories.segments, histories.times)
    boundaries = np.append(np.flatnonzero(is_new_time | (histories.segments > 0)), [event_count, event_count])
    next_indices = np.searchsorted(boundaries, starts + splits, "right")
    previous_splits = boundaries[next_indices - 1] - starts
    next_splits = boundaries[np.minimum(next_indices, len(boundaries) - 1)] - starts
    return np.select([previous_splits > 0, next_splits < lengths], [previous_splits, next_splits], splits)


def select_first_fit(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """Return a mask of the items that first-fit packing, in the order of `sizes`, puts into one bin of `capacity`."""
    mask = np.zeros(len(sizes), bool)
    for index, size in enumerate(sizes.tolist()):
        if size <= capacity:
            capacity -= size
            mask[index] = True
    return mask
