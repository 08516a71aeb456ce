"""Per-event features of a causal model: quantile ranks of amounts, frequent category values, and their novelty.

They are fitted without labels or gradients. The network embeds them as `SourceBatch.context`, and the decayed counts
and the forecast targets are sums of them.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from autorisk.batch import ArrayCodes, Codes
from autorisk.clock import MICROSECONDS_PER_SECOND
from autorisk.data.event_store import StoredSource
from autorisk.data.point_in_time import EventSequences
from autorisk.features.segment_ops import lookup_token_indices
from autorisk.features.source_events import read_field_numbers, read_field_tokens
from autorisk.fields.tokens import UNKNOWN_TOKEN
from autorisk.model.inputs.amount_ranks import AmountQuantiles, RankInterpolator
from autorisk.utils.array_io import take_rows
from autorisk.utils.frequencies import find_top_values
from autorisk.utils.ragged import allocate_max_min_fair, find_group_starts

# The ranks that have an embedding. Other ranks interpolate linearly between two of them.
ANCHOR_RANKS = np.array([0, 0.03, 0.15, 0.38, 0.62, 0.85, 0.97, 1], np.float32)
EMBEDDING_ROWS_PER_AMOUNT = len(ANCHOR_RANKS) + 1  # The last row is weighted by the amount's magnitude.
_MAX_FREQUENT_TOKENS = 96  # For one source, over all its category fields.
_MAX_AMOUNT_GROUPS = 96  # For one source, over all its amount fields.
_MIN_EVENTS_PER_FREQUENT_TOKEN = 50
_MIN_USER_FRACTION_PER_FREQUENT_TOKEN = 0.005
_GAP_FIELD_INDEX = -1  # A virtual amount field: the seconds since the previous distinct timestamp.
_AMOUNT_CHUNK_SIZE = 16_384  # Small enough for the processor's cache.


class Novelty(IntEnum):
    """The relation of an event's category value to the preceding events of its sequence."""

    NEW = 0
    SEEN = 1
    REPEATED = 2  # Equal to the value of the previous event.


class EventFeatures(NamedTuple):
    """The features of one source's events, as sparse rows with one entry in each group of columns.

    The groups of count columns are: all events (1 column); whether the event has a new timestamp (2); for each category
    field, its frequent values and one column for the rest; in an ordered source, the `Novelty` of each category field.
    The groups of amount columns are, for each amount: all events (1 column); if it is grouped, its groups.
    """

    count_columns: np.ndarray  # [events, count groups]: the column that the event increments
    amount_columns: np.ndarray  # [events, amount groups]: the column that the event's amount belongs to
    ranks: np.ndarray  # [events, amount groups]: the amount's rank within that column, in [0, 1], or NaN
    scaled_amounts: np.ndarray  # [events, amount groups]: the amount divided by the scale of that column, or NaN

    def to_codes(self) -> ArrayCodes:
        """Pack the features compactly: `rows` has both kinds of columns, and `values` the ranks and the amounts."""
        columns = np.concatenate([self.count_columns, self.amount_columns], axis=1, dtype=np.int16)
        return ArrayCodes(np.concatenate([self.ranks, self.scaled_amounts], axis=1), rows=columns)


class EventFeatureTensors(NamedTuple):
    """`EventFeatures` in a batch."""

    count_columns: Tensor
    amount_columns: Tensor
    ranks: Tensor
    scaled_amounts: Tensor

    @classmethod
    def from_codes(cls, codes: Codes) -> Self:
        """Invert `EventFeatures.to_codes`, without a copy."""
        assert codes.rows is not None
        amount_count = codes.values.shape[1] // 2
        split = codes.rows.shape[1] - amount_count
        return cls(
            codes.rows[:, :split], codes.rows[:, split:], codes.values[:, :amount_count], codes.values[:, amount_count:]
        )


@dataclass
class EventFeaturizer:
    """Computes the `EventFeatures` of one source."""

    category_fields: list[int]  # Field indices.
    frequent_tokens: list[np.ndarray]  # For each of `category_fields`, by descending user count.
    amount_quantiles: list[AmountQuantiles]
    is_ordered: bool  # Novelty is defined only in an ordered source.

    def __post_init__(self) -> None:
        novelty_sizes = [len(Novelty)] * len(self.category_fields) if self.is_ordered else []
        self.count_group_sizes = [1, 2, *(len(tokens) + 1 for tokens in self.frequent_tokens), *novelty_sizes]
        self.amount_group_sizes = [
            size for amount in self.amount_quantiles for size in (1, len(amount.scales) - 1) if size
        ]
        self.count_column_count = sum(self.count_group_sizes)
        self.amount_column_count = sum(self.amount_group_sizes)
        self.embedding_row_count = EMBEDDING_ROWS_PER_AMOUNT * self.amount_column_count + sum(novelty_sizes)

    @cached_property
    def _rank_interpolator(self) -> RankInterpolator:
        return RankInterpolator(self.amount_quantiles)

    @classmethod
    def fit(cls, source: StoredSource, events: EventSequences) -> Self:
        """Fit on training histories. `events` must hold only events of `source`."""
        plugins = [field.plugin for field in source.fitted.declared_fields]
        category_fields = [
            index
            for index, plugin in enumerate(plugins)
            if plugin.reads == "category" and plugin.tokens and source.codes[index].offsets is None
        ]
        field_tokens = [_read_tokens(source, index, events) for index in category_fields]
        candidates = [_find_frequent_tokens(tokens, events) for tokens in field_tokens]
        candidate_counts = np.array([[len(tokens) for tokens in candidates]], np.int64)
        limits = allocate_max_min_fair(candidate_counts, _MAX_FREQUENT_TOKENS)[0]
        frequent_tokens = [tokens[:limit] for tokens, limit in zip(candidates, limits, strict=True)]
        categories = [
            lookup_token_indices(tokens, frequent)
            for tokens, frequent in zip(field_tokens, frequent_tokens, strict=True)
        ]

        amount_fields = [index for index, plugin in enumerate(plugins) if plugin.reads == "number"]
        max_group_count = _MAX_AMOUNT_GROUPS // max(1, len(amount_fields))
        amount_quantiles = [
            AmountQuantiles.fit(index, _read_amounts(source, index, events), categories, max_group_count)
            for index in amount_fields
        ]
        if source.read_options.is_on_timeline:
            gaps = _read_amounts(source, _GAP_FIELD_INDEX, events)
            amount_quantiles.append(AmountQuantiles.fit(_GAP_FIELD_INDEX, gaps, [], 0))
        return cls(category_fields, frequent_tokens, amount_quantiles, source.read_options.ordered)

    def transform(self, source: StoredSource, events: EventSequences) -> EventFeatures:
        """Compute the features of `events`, which must all be of `source`. No feature depends on a future event."""
        event_count = len(events.row_indices)
        field_tokens = [_read_tokens(source, index, events) for index in self.category_fields]
        categories = [
            lookup_token_indices(tokens, frequent)
            for tokens, frequent in zip(field_tokens, self.frequent_tokens, strict=True)
        ]
        has_new_timestamp = find_group_starts(events.sequence_indices, events.times)
        group_indices = [np.zeros(event_count, np.int32), has_new_timestamp, *categories]
        if self.is_ordered:
            for index, tokens in zip(self.category_fields, field_tokens, strict=True):
                group_indices.append(_compute_novelty(source, index, tokens, events))
        count_columns = np.empty((event_count, len(group_indices)), np.int32)
        group_offsets = accumulate(self.count_group_sizes[:-1], initial=0)
        for group, (indices, offset) in enumerate(zip(group_indices, group_offsets, strict=True)):
            count_columns[:, group] = indices + offset

        amount_columns, amounts = self._assign_amount_columns(source, events, categories)
        ranks = np.empty(amounts.shape, np.float32)
        scaled_amounts = np.empty(amounts.shape, np.float32)
        for start in range(0, amounts.size, _AMOUNT_CHUNK_SIZE):
            chunk = slice(start, start + _AMOUNT_CHUNK_SIZE)
            ranks.ravel()[chunk], scaled_amounts.ravel()[chunk] = self._rank_interpolator.transform(
                amounts.ravel()[chunk], amount_columns.ravel()[chunk]
            )
        return EventFeatures(count_columns, amount_columns.astype(np.int32), ranks, scaled_amounts)

    def _assign_amount_columns(
        self, source: StoredSource, events: EventSequences, categories: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the amount columns and the raw amounts, both of shape [events, amount groups]."""
        shape = (len(events.row_indices), len(self.amount_group_sizes))
        columns = np.empty(shape, np.intp)
        amounts = np.empty(shape)
        column_offset = 0
        group = 0
        for quantiles in self.amount_quantiles:
            values = _read_amounts(source, quantiles.field_index, events)
            row_count = len(quantiles.scales)
            quantile_rows: list[np.ndarray | int] = [0]
            if row_count > 1:
                quantile_rows.append(1 + np.minimum(categories[quantiles.group_by_index], row_count - 2))
            for rows in quantile_rows:
                columns[:, group] = column_offset + rows
                amounts[:, group] = values
                group += 1
            column_offset += row_count
        return columns, amounts

    def to_state(self) -> dict[str, Any]:
        """Return the fitted values as JSON."""
        return {
            "category_fields": self.category_fields,
            "frequent_tokens": [tokens.tolist() for tokens in self.frequent_tokens],
            "amount_quantiles": [quantiles.to_state() for quantiles in self.amount_quantiles],
            "is_ordered": self.is_ordered,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Restore a featurizer from the result of `to_state`."""
        return cls(
            category_fields=state["category_fields"],
            frequent_tokens=[np.array(tokens, np.int64) for tokens in state["frequent_tokens"]],
            amount_quantiles=[AmountQuantiles.from_state(quantiles) for quantiles in state["amount_quantiles"]],
            is_ordered=state["is_ordered"],
        )


def _read_tokens(source: StoredSource, field_index: int, events: EventSequences) -> np.ndarray:
    tokens, _ = read_field_tokens(source, field_index, events.row_indices)
    return tokens.astype(np.int64)


def _read_amounts(source: StoredSource, field_index: int, events: EventSequences) -> np.ndarray:
    if field_index != _GAP_FIELD_INDEX:
        return read_field_numbers(source, field_index, events.row_indices)
    gap_seconds = np.diff(events.times, prepend=0) / MICROSECONDS_PER_SECOND
    return np.where(find_group_starts(events.sequence_indices) | (gap_seconds == 0), np.nan, gap_seconds)


def _find_frequent_tokens(tokens: np.ndarray, events: EventSequences) -> np.ndarray:
    """Return the tokens that have enough events and users, by descending user count."""
    event_counts = np.bincount(tokens, minlength=1)
    vocabulary_size = len(event_counts)
    user_token_pairs = np.unique(events.sequence_indices * vocabulary_size + tokens)
    user_counts = np.bincount(user_token_pairs % vocabulary_size, minlength=vocabulary_size)
    min_user_count = _MIN_USER_FRACTION_PER_FREQUENT_TOKEN * len(events.user_indices)
    is_frequent = (event_counts >= _MIN_EVENTS_PER_FREQUENT_TOKEN) & (user_counts >= min_user_count)
    return find_top_values(user_counts * is_frequent)


def _compute_novelty(source: StoredSource, field_index: int, tokens: np.ndarray, events: EventSequences) -> np.ndarray:
    """Return the `Novelty` of each event's value, as int32."""
    value_ids = tokens
    unknown_indices = np.flatnonzero(tokens == UNKNOWN_TOKEN)
    if len(unknown_indices):
        # Values outside the vocabulary, such as payees or devices, are distinguished by their raw value.
        raw_values = take_rows(source.values.column(field_index), events.row_indices[unknown_indices])
        value_ids = tokens.copy()
        value_ids[unknown_indices] = tokens.max() + 1 + raw_values.dictionary_encode().indices.fill_null(0).to_numpy()
    value_count = value_ids.max(initial=0) + 1
    keys = events.sequence_indices * value_count + value_ids
    key_range = len(events.user_indices) * value_count
    if key_range > 16 * len(keys):
        first_indices = np.unique(keys, return_index=True)[1]
    else:  # A dense table is small enough, and avoids the sort.
        first_indices = np.full(key_range, len(keys))
        np.minimum.at(first_indices, keys, np.arange(len(keys)))
        first_indices = first_indices[first_indices < len(keys)]
    # A value that differs from the previous event's is one below `REPEATED`, which is `SEEN`.
    novelty = Novelty.REPEATED.value - find_group_starts(keys).astype(np.int32)
    novelty[first_indices] = Novelty.NEW
    return novelty
