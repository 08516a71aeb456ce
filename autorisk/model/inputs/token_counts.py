"""The exact counts that the count projection is computed from, for each sequence or for each shared cut-off.

The cut-offs of a batch form a grid of shape [sequences, positions], where a position is the ordinal of a cut-off in
its sequence. Each event is counted once, in the bin of the first cut-off that sees it, and a cumulative sum along the
positions gives the counts of the following cut-offs. With three cut-offs in sequence 0 and two in sequence 1, the bins
are [[0, 1, 2], [3, 4, 5]]. An event between the cut-offs of sequence 1 is counted in bin 4, and bin 5 stays empty.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from autorisk.batch import Batch, Codes, CutoffBatch
from autorisk.data.event_store import EventStore
from autorisk.fields.time import TimeField
from autorisk.fields.tokens import MISSING_TOKEN

AMOUNT_STATISTIC_COUNT = 6
_HALF_LIFE_EVENTS = 16  # Of the exponential moving average of an amount.
_MAX_HALF_LIVES = 60  # Beyond this the weights approach subnormal numbers, which are slow.
_NORM_EPSILON = 0.1


class SparseTokenCounts(NamedTuple):
    """A matrix of samples by tokens in coordinate format, sorted by sample. All tensors have the shape [entries]."""

    sample_indices: Tensor
    token_ids: Tensor  # In the vocabulary of all fields of all sources.
    counts: Tensor
    rank_sums: Tensor  # Over the token's events: the rank, in [0, 1], of the source's first amount field.
    ranked_counts: Tensor  # The number of those events in which that amount is present.


class TokenCounts(NamedTuple):
    """The counts of several samples: the fields of `SparseTokenCounts`, and two dense blocks.

    A sample is a sequence, or a cut-off if the batch has shared cut-offs.
    """

    sample_indices: Tensor
    token_ids: Tensor
    counts: Tensor
    rank_sums: Tensor
    ranked_counts: Tensor
    temporal_histograms: Tensor  # [samples, any]: square roots of the frequencies of gaps, ages, hours and weekdays
    statistics: Tensor  # [samples, any]: each source's log event count, and the statistics of each amount field

    @property
    def sample_count(self) -> int:
        """The number of samples, including those without tokens."""
        return len(self.statistics)

    @classmethod
    def concatenate(cls, batch_counts: list[TokenCounts]) -> Self:
        """Concatenate the samples of several batches."""
        shifted_counts = []
        sample_offset = 0
        for counts in batch_counts:
            shifted_counts.append(counts._replace(sample_indices=counts.sample_indices + sample_offset))
            sample_offset += counts.sample_count
        return cls(*map(torch.cat, zip(*shifted_counts, strict=True)))

    def compute_sample_sums(self, values: Tensor) -> Tensor:
        """Return for each entry the sum of `values` over all entries of its sample. Both have the shape [entries]."""
        sums = values.new_zeros(self.sample_count).index_add_(0, self.sample_indices, values)
        return sums.index_select(0, self.sample_indices)

    def normalize(self, values: Tensor) -> Tensor:
        """Scale each sample's `values` to an L2 norm of about 1. A norm close to zero is not amplified."""
        return values / (self.compute_sample_sums(values.square()) + _NORM_EPSILON).sqrt()


class EventBins(NamedTuple):
    """The location in a `CutoffGrid` of each event of one source. All tensors have the shape [events]."""

    sequence_indices: Tensor
    positions: Tensor | None  # None if the batch has no shared cut-offs.
    bin_indices: Tensor  # Into the flattened grid.


class CutoffGrid:
    """The cut-offs of a batch, arranged in a grid of shape [sequence_count, position_count]."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self.device = batch.user.device
        self.shared_cutoffs = batch.shared_cutoffs
        self.sequence_count = len(batch.user)
        self.position_count = 1
        if self.shared_cutoffs:
            sequence_indices = self.shared_cutoffs.sequence_index
            first_cutoffs = torch.searchsorted(sequence_indices, sequence_indices)
            self.cutoff_positions = torch.arange(len(sequence_indices), device=self.device) - first_cutoffs
            self.position_count = int(self.cutoff_positions.max()) + 1
            self._cutoff_bins = sequence_indices * self.position_count + self.cutoff_positions
        self.bin_count = self.sequence_count * self.position_count

    def locate_events(self, source_index: int) -> EventBins:
        """Assign each event of a source to the bin of the first cut-off that sees it."""
        sequence_indices = self._batch.layout.owner_of(self._batch.sources[source_index].slot)
        if not self.shared_cutoffs:
            return EventBins(sequence_indices, None, sequence_indices)
        positions = self.cutoff_positions.index_select(0, self.shared_cutoffs.first_visible_cutoff[source_index])
        return EventBins(sequence_indices, positions, sequence_indices * self.position_count + positions)

    def select_cutoffs(self, values: Tensor) -> Tensor:
        """Gather [sequence_count, position_count, width] into [cutoffs, width]."""
        return values.flatten(0, 1).index_select(0, self._cutoff_bins) if self.shared_cutoffs else values[:, 0]

    def count_cumulatively(self, flat_indices: Tensor, width: int) -> Tensor:
        """Count indices into the flattened [bin_count, width] up to each cut-off. The result is [cutoffs, width]."""
        counts = torch.bincount(flat_indices.flatten(), minlength=self.bin_count * width).float()
        counts = counts.view(self.sequence_count, self.position_count, width)
        return self.select_cutoffs(counts.cumsum(1) if self.shared_cutoffs else counts)


class TokenOccurrences(NamedTuple):
    """The occurrences of one field's tokens. All tensors have the shape [occurrences]."""

    keys: Tensor  # sequence_index * vocabulary_size + token_id
    positions: Tensor | None  # As in `EventBins`.
    ranks: Tensor | None  # The rank of the event's amount, in (0, 1], or 0 if it is missing.

    @classmethod
    def from_codes(
        cls, codes: Codes, token_offset: int, vocabulary_size: int, bins: EventBins, ranks: Tensor | None
    ) -> Self:
        """List the tokens in `codes`.

        Args:
            codes: One field of a source's events.
            token_offset: The id of the field's token 0 in the vocabulary of all fields.
            vocabulary_size: The size of that vocabulary.
            bins: The location of the events.
            ranks: The amount rank of each event, or None if the field is not paired with an amount.
        """
        key_offsets = bins.sequence_indices * vocabulary_size + token_offset
        positions = bins.positions
        if codes.offsets is not None:
            event_indices = codes.compute_event_indices()
            key_offsets = key_offsets.index_select(0, event_indices)
            positions = None if positions is None else positions.index_select(0, event_indices)
            ranks = None if ranks is None else ranks.index_select(0, event_indices)
        return cls(key_offsets.add_(codes.values), positions, ranks)


def aggregate_tokens(fields: list[TokenOccurrences], vocabulary_size: int, grid: CutoffGrid) -> SparseTokenCounts:
    """Aggregate the token occurrences of all fields by sample and token."""
    field_keys = [field.keys for field in fields] or [torch.zeros(0, dtype=torch.int64, device=grid.device)]
    unique_keys, field_key_indices = _find_unique_keys(field_keys, grid.sequence_count * vocabulary_size)
    key_count = len(unique_keys)
    sums = torch.zeros(3, grid.position_count * key_count, device=grid.device)
    counts, rank_sums, ranked_counts = sums
    for field, indices in zip(fields, field_key_indices, strict=False):
        if field.positions is not None:
            indices.add_(field.positions, alpha=key_count)
        counts.index_add_(0, indices, sums.new_ones(len(indices)))
        if field.ranks is not None:
            rank_sums.index_add_(0, indices, field.ranks)
            ranked_counts.index_add_(0, indices, field.ranks.sign())
    sequence_indices = unique_keys // vocabulary_size
    token_ids = unique_keys - sequence_indices * vocabulary_size
    if not grid.shared_cutoffs:
        return SparseTokenCounts(sequence_indices, token_ids, counts, rank_sums, ranked_counts)

    position_sums = sums.view(3, grid.position_count, key_count)
    for position in range(1, grid.position_count):
        position_sums[:, position] += position_sums[:, position - 1]
    # Each cut-off takes the keys of its sequence at its position, except for the tokens that have not yet occurred.
    first_keys = torch.searchsorted(sequence_indices, grid.shared_cutoffs.sequence_index)
    key_counts = torch.searchsorted(sequence_indices, grid.shared_cutoffs.sequence_index, right=True) - first_keys
    cutoff_indices = torch.repeat_interleave(key_counts)
    shifts = first_keys + grid.cutoff_positions * key_count + key_counts - key_counts.cumsum(0)
    sum_indices = torch.arange(len(cutoff_indices), device=grid.device) + shifts.index_select(0, cutoff_indices)
    nonzero_entries = counts.index_select(0, sum_indices).nonzero()[:, 0]
    sum_indices = sum_indices.index_select(0, nonzero_entries)
    return SparseTokenCounts(
        sample_indices=cutoff_indices.index_select(0, nonzero_entries),
        token_ids=token_ids.repeat(grid.position_count).index_select(0, sum_indices),
        counts=counts.index_select(0, sum_indices),
        rank_sums=rank_sums.index_select(0, sum_indices),
        ranked_counts=ranked_counts.index_select(0, sum_indices),
    )


def _find_unique_keys(key_groups: list[Tensor], key_range: int) -> tuple[Tensor, list[Tensor]]:
    """Return the sorted unique keys, all below `key_range`, and each group's indices into them.

    This equals `torch.unique(..., return_inverse=True)`, but uses a dense table instead of a sort if that is small.
    """
    group_sizes = [len(keys) for keys in key_groups]
    if key_range > 32 * sum(group_sizes):
        unique_keys, inverse = torch.unique(torch.cat(key_groups), return_inverse=True)
        return unique_keys, list(inverse.split(group_sizes))
    is_present = key_groups[0].new_zeros(key_range, dtype=torch.bool)
    for keys in key_groups:
        is_present.index_fill_(0, keys, True)
    unique_keys = is_present.nonzero()[:, 0]
    key_indices = key_groups[0].new_empty(key_range)
    key_indices.index_copy_(0, unique_keys, torch.arange(len(unique_keys), device=unique_keys.device))
    return unique_keys, [key_indices.index_select(0, keys) for keys in key_groups]


def compute_amount_statistics(buckets: Tensor, bucket_count: int, bins: EventBins, grid: CutoffGrid) -> Tensor:
    """Compute statistics of an amount's ranks, where a rank is `bucket / bucket_count`.

    Args:
        buckets: The quantile bucket of each event, or `MISSING_TOKEN`. Shape [events].
        bucket_count: The number of buckets, including that for missing values.
        bins: The location of the events.
        grid: The cut-offs of the batch.

    Returns:
        The mean, standard deviation, minimum, maximum, last value and exponential moving average, shape
        [cutoffs, AMOUNT_STATISTIC_COUNT]. They are zero if no amount is present.
    """
    bin_indices = bins.bin_indices
    if not buckets.all():
        present_indices = (buckets > MISSING_TOKEN).nonzero()[:, 0]
        buckets = buckets.index_select(0, present_indices)
        bin_indices = bin_indices.index_select(0, present_indices)
    histograms = grid.count_cumulatively(bin_indices * bucket_count + buckets, bucket_count).double()
    ranks = torch.arange(bucket_count, device=grid.device, dtype=torch.float64) / bucket_count
    event_counts = histograms.sum(1)
    is_occupied = histograms.sign()
    frequencies = histograms / event_counts.clamp(min=1)[:, None]
    mean = frequencies @ ranks
    std = (frequencies @ ranks.square() - mean.square()).clamp(min=0).sqrt()
    minimum = ranks[is_occupied.argmax(1)]
    maximum = (is_occupied * ranks).amax(1)

    # The events are sorted by bin. Each decays to the end of its bin, and each bin's sum to the ends of the next bins.
    grid_shape = (grid.sequence_count, grid.position_count, 1)
    bin_ends = torch.searchsorted(bin_indices, torch.arange(grid.bin_count, device=grid.device), right=True)
    lags = bin_ends.index_select(0, bin_indices) - torch.arange(1, len(bin_indices) + 1, device=grid.device)
    decayed_buckets = buckets * _compute_decay(lags)
    decayed_sums = (
        decayed_buckets.new_zeros(grid.bin_count).index_add_(0, bin_indices, decayed_buckets).view(grid_shape)
    )
    bin_ends = bin_ends.view(grid_shape)
    if grid.shared_cutoffs:
        decayed_sums = _compute_decay((bin_ends - bin_ends.mT).abs()).tril() @ decayed_sums
    weight_sums = (1 - _compute_decay(event_counts)) / (1 - 0.5 ** (1 / _HALF_LIFE_EVENTS))  # A geometric series.
    moving_average = grid.select_cutoffs(decayed_sums)[:, 0] / (bucket_count * weight_sums.clamp(min=1))

    last_buckets = torch.cat([buckets.new_zeros(1), buckets])[grid.select_cutoffs(bin_ends)[:, 0]]
    last = last_buckets * (event_counts > 0) / bucket_count
    return torch.stack([mean, std, minimum, maximum, last, moving_average], dim=1).float()


def _compute_decay(lags: Tensor) -> Tensor:
    """Return the weight of an event that is followed by `lags` others."""
    return torch.exp2(lags.clamp(max=_MAX_HALF_LIVES * _HALF_LIFE_EVENTS) * (-1 / _HALF_LIFE_EVENTS))


def add_age_counts(store: EventStore, batch: Batch, cutoffs: CutoffBatch) -> CutoffBatch:
    """Return `cutoffs` with `age_counts`: for each time field, a histogram of the event ages at each cut-off.

    The codes of a time field hold the ages only at the last cut-off of their sequence.
    """
    sequence_indices = cutoffs.sequence_index.numpy()
    first_cutoffs = np.searchsorted(sequence_indices, sequence_indices)
    age_counts = {}
    for source_index, (stored_source, source) in enumerate(zip(store.sources, batch.sources, strict=True)):
        first_visible_cutoffs = cutoffs.first_visible_cutoff[source_index].numpy()
        starts = np.searchsorted(first_visible_cutoffs, first_cutoffs)
        ends = np.searchsorted(first_visible_cutoffs, np.arange(len(sequence_indices)), "right")
        for field_index, field in enumerate(stored_source.fitted.fields):
            if isinstance(field.plugin, TimeField):
                timestamps = stored_source.codes[field_index].values[source.row.numpy(), 0]
                histograms = field.plugin.count_ages(timestamps, starts, ends, cutoffs.time.numpy())
                age_counts[source_index, field_index] = histograms
    return cutoffs._replace(age_counts=age_counts)
