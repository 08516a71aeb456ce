"""Attention masks and adjacency of the tiles of a batch. They are computed once and shared by all blocks.

A tile is a fixed-size block of slots of one segment. A slot is one position of the encoder's input.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from autorisk.batch import Layout

# Additive attention bias of a masked key. It is finite in half precision, so that an all-padding tile gives no NaN.
MASKED_BIAS = -30_000.0
_MIN_CHUNK_SIZE = 16
_PADDING_GROUP_ID = 0.5  # Differs from every real group id, as those are integers.


class BandedMask(NamedTuple):
    """A block-banded attention mask among tiles, whose size is linear in the tile count.

    A tile attends only within its group, which is its sequence or its segment. The query tiles are split into chunks.
    Each chunk attends to a window of key tiles that extends beyond the chunk by the length of the longest group.
    """

    key_indices: Tensor  # [chunks, window_size]: the tile index of each key
    is_masked: Tensor  # [chunks, window_size, chunk_size], float: 0 where the query may attend to the key, else 1

    @classmethod
    def from_groups(cls, group_ids: Tensor, is_causal: bool, max_group_size: int | None = None) -> Self:
        """Build the mask.

        Args:
            group_ids: Shape [tiles]. The tiles of a group are contiguous, and adjacent groups have different ids.
            is_causal: Whether to mask the keys that follow their query.
            max_group_size: An upper bound on the tiles of a group. Without it they are counted, which waits for a GPU.
        """
        tile_count = len(group_ids)
        max_group_size = max_group_size or int(group_ids.unique_consecutive(return_counts=True)[1].max())
        # A power of two limits the number of shapes, for each of which kernels are built.
        radius = 1 << (max_group_size - 1).bit_length()
        chunk_size = max(_MIN_CHUNK_SIZE, radius)
        left_margin = radius
        right_margin = 0 if is_causal else radius
        if left_margin + chunk_size + right_margin >= tile_count:
            chunk_size = tile_count
            left_margin = right_margin = 0
        chunk_starts = torch.arange(0, tile_count, chunk_size, device=group_ids.device)[:, None]
        key_offsets = torch.arange(-left_margin, chunk_size + right_margin, device=group_ids.device)

        # The mask is computed in floats, because Boolean operations are several times slower on a CPU.
        padding = (left_margin, right_margin + -tile_count % chunk_size)
        padded_ids = functional.pad(group_ids.float(), padding, value=_PADDING_GROUP_ID)
        key_ids = padded_ids.unfold(0, len(key_offsets), chunk_size)
        is_masked = (key_ids[:, :, None] - key_ids[:, None, left_margin : left_margin + chunk_size]).abs_()
        if is_causal:
            is_masked += is_masked.new_ones(is_masked.shape[1:]).tril_(-left_margin - 1)
        return cls((chunk_starts + key_offsets).clamp_(0, tile_count - 1), is_masked.clamp_(max=1))

    def split_queries(self, per_tile: Tensor) -> Tensor:
        """Reshape [tiles, width] to [chunks, chunk_size, width], padding the last chunk with zeros."""
        chunk_count, _, chunk_size = self.is_masked.shape
        padding_count = chunk_count * chunk_size - len(per_tile)
        if padding_count:
            per_tile = functional.pad(per_tile, (0, 0, 0, padding_count))
        return per_tile.unflatten(0, (chunk_count, chunk_size))

    def gather_keys(self, per_tile: Tensor) -> Tensor:
        """Gather [tiles, ...] into [chunks, window_size, ...]."""
        if self.key_indices.shape == (1, len(per_tile)):
            return per_tile[None]
        return per_tile.index_select(0, self.key_indices.flatten()).unflatten(0, self.key_indices.shape)


class TileMasks(NamedTuple):
    """A layout and the masks derived from it, in the dtype of the events."""

    layout: Layout
    valid: Tensor  # [tiles, tile_size]: 1 for an event and 0 for padding
    is_continuation: Tensor  # [tiles, 1, 1]: 1 where a tile is in the same segment as the previous tile
    band: BandedMask
    local_bias: Tensor  # [tiles or 1, keys, queries or 1]: additive bias of attention within a tile
    global_bias: Tensor  # [chunks, window_size, queries]: additive bias of attention among tiles

    @classmethod
    def from_layout(
        cls, layout: Layout, dtype: torch.dtype, is_causal: bool, head_count: int, min_radius: int = 1
    ) -> Self:
        """Build the masks for multi-query attention, in which each position has `head_count` consecutive queries.

        `min_radius` raises the layout's bound on the tiles of a sequence, so that more batches share one shape.
        """
        valid = layout.valid.to(dtype)
        is_same_segment = (layout.segment[1:] == layout.segment[:-1]).to(dtype)
        is_continuation = functional.pad(is_same_segment, (1, 0))[:, None, None]
        max_group_size = layout.max_sequence_tiles and max(layout.max_sequence_tiles, min_radius)
        band = BandedMask.from_groups(layout.segment if is_causal else layout.owner, is_causal, max_group_size)
        if is_causal:
            causal_bias = valid.new_full((1, layout.tile, layout.tile), MASKED_BIAS).tril_(-1)
            local_bias = _repeat_for_heads(causal_bias, head_count)
        else:
            local_bias = ((1 - valid) * MASKED_BIAS)[..., None]
        global_bias = _repeat_for_heads(band.is_masked.to(dtype) * MASKED_BIAS, head_count)
        return cls(layout, valid, is_continuation, band, local_bias, global_bias)


def _repeat_for_heads(bias: Tensor, head_count: int) -> Tensor:
    """Repeat each entry of the last axis `head_count` times."""
    return torch.stack([bias] * head_count, dim=-1).flatten(-2)
