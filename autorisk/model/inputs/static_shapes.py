"""Padding of batches to one set of shapes, which a compiled step and a CUDA graph need.

Every tensor is padded along its first axis. The padding is zeros, which the network and the tasks ignore, except in the
few index tensors that must stay sorted. Padding events go into the last tile, which is always a padding tile.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autorisk.batch import Batch, Codes, Layout
from autorisk.utils.nested import map_leaves

_HEADROOM = 1.03  # Over the largest size in the example batches.
_SIZE_MULTIPLE = 128  # Also the group size of the sampled softmax.


class BatchPadder:
    """Pads batches to capacities that are measured on example batches."""

    def __init__(self, examples: Iterable[Batch], max_sequence_tiles: int) -> None:
        """`max_sequence_tiles` bounds the tiles of one sequence in any batch, and replaces each layout's own."""
        self._max_sequence_tiles = max_sequence_tiles
        sizes = np.array([_list_sizes(batch) for batch in examples])
        capacities = np.ceil((sizes.max(axis=0) * _HEADROOM + 1) / _SIZE_MULTIPLE) * _SIZE_MULTIPLE
        self._capacities: list[int] = capacities.astype(int).tolist()

    def pad(self, batch: Batch) -> Batch:
        """Return `batch` with the static shapes, or unchanged in the rare case that it exceeds a capacity."""
        if any(size >= capacity for size, capacity in zip(_list_sizes(batch), self._capacities, strict=True)):
            return batch
        capacities = iter(self._capacities)

        def pad_leaf(leaf: Tensor | Codes) -> Tensor | Codes:
            if isinstance(leaf, Tensor):
                return _pad_rows(leaf, next(capacities))
            return _pad_codes(leaf, next(capacities), next(capacities), next(capacities))

        padded: Batch = map_leaves(pad_leaf, batch, (Tensor, Codes))
        for source, padded_source in zip(batch.sources, padded.sources, strict=True):
            padded_source.slot[len(source.slot) :] = padded.layout.valid.numel() - 1
        _number_padding_tiles(padded.layout, len(batch.layout.owner))
        layout = padded.layout._replace(max_sequence_tiles=self._max_sequence_tiles)
        return padded._replace(layout=layout, is_padded=True)


def _list_sizes(batch: Batch) -> list[int]:
    """List the row count of each tensor. `Codes` have three sizes: events, values and pretrained vectors."""
    sizes = []

    def add_sizes(leaf: Any) -> None:
        if isinstance(leaf, Tensor):
            sizes.append(len(leaf))
        else:
            extra_value_count = len(leaf.values) - leaf.event_count
            sizes.extend([leaf.event_count, extra_value_count, 0 if leaf.vectors is None else len(leaf.vectors)])

    map_leaves(add_sizes, batch, (Tensor, Codes))
    return sizes


def _pad_rows(tensor: Tensor, row_count: int) -> Tensor:
    array = tensor.numpy()  # NumPy starts no threads of its own in a loader thread.
    padded = np.empty((row_count, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    padded[len(array) :] = 0
    return torch.from_numpy(padded)


def _pad_codes(codes: Codes, event_count: int, extra_value_count: int, vector_count: int) -> Codes:
    """Pad `codes`. If they are ragged, the padding events share the padding values evenly, at least one each."""
    rows = None if codes.rows is None else _pad_rows(codes.rows, event_count)
    vectors = None if codes.vectors is None else _pad_rows(codes.vectors, vector_count)
    if codes.offsets is None:
        return Codes(_pad_rows(codes.values, event_count), None, rows, vectors)
    value_count = event_count + extra_value_count
    padding_count = event_count - codes.event_count
    padding_ends = (
        len(codes.values) + np.arange(1, padding_count + 1) * (value_count - len(codes.values)) // padding_count
    )
    offsets = torch.from_numpy(np.concatenate([codes.offsets.numpy(), padding_ends]))
    return Codes(_pad_rows(codes.values, value_count), offsets, rows, vectors)


def _number_padding_tiles(layout: Layout, first_tile: int) -> None:
    """Make each padding tile a sequence and a segment of its own."""
    tile_indices = torch.arange(first_tile, len(layout.owner))
    layout.owner[first_tile:] = tile_indices
    layout.segment[first_tile:] = tile_indices
