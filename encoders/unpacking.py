"""Conversion between packed tiles and padded sequences, for encoders that cannot operate on tiles."""

from collections.abc import Callable

import torch
from torch import Tensor

from autorisk.batch import TILE_SIZE, Layout


def compute_positions(layout: Layout) -> Tensor:
    """Return each slot's position in its sequence, not counting padding. The shape is [tiles, tile_size]."""
    valid = layout.valid.long()
    batch_positions = valid.flatten().cumsum(0).view_as(valid) - valid
    first_tiles = torch.searchsorted(layout.owner, layout.owner)
    return batch_positions - batch_positions[first_tiles, :1]


def bucket_by_length(layout: Layout) -> list[tuple[Tensor, Tensor]]:
    """Group the non-empty sequences into buckets whose lengths round up to the same power of two.

    Returns:
        For each bucket, indices into the batch's events and a mask that is false for padding. Both have the shape
        [sequences, length].
    """
    lengths = layout.sum_by_sequence(layout.valid.sum(1))
    starts = lengths.cumsum(0) - lengths
    bucket_ids = (lengths.clamp(min=TILE_SIZE) / TILE_SIZE).log2().ceil()
    buckets = []
    for bucket_id in bucket_ids[lengths > 0].unique():
        in_bucket = (bucket_ids == bucket_id) & (lengths > 0)
        positions = torch.arange(int(lengths[in_bucket].max()), device=lengths.device)
        valid_mask = positions < lengths[in_bucket, None]
        buckets.append(((starts[in_bucket, None] + positions) * valid_mask, valid_mask))
    return buckets


def by_sequence(encode: Callable[[Tensor, Tensor], Tensor], events: Tensor, layout: Layout) -> Tensor:
    """Apply an encoder of padded sequences to packed tiles, one length bucket at a time.

    Args:
        encode: Takes events, shape [sequences, length, hidden], and a mask, shape [sequences, length], that is false
            for padding. Returns states with the shape of the events.
        events: Shape [tiles, tile_size, hidden].
        layout: The layout of `events`.

    Returns:
        States with the shape of `events`.
    """
    flat_events = events.flatten(0, 1)
    event_slots = layout.valid.flatten().nonzero()[:, 0]
    output = flat_events
    for event_indices, valid_mask in bucket_by_length(layout):
        slots = event_slots[event_indices]
        states = encode(flat_events.index_select(0, slots.flatten()).view(*slots.shape, -1), valid_mask)
        output = output.index_copy(0, slots[valid_mask], states[valid_mask].to(flat_events.dtype))
    return output.view_as(events)
