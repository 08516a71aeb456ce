"""BERT: learned position embeddings and full attention. Embeddings may be narrower than the layers, as in ELECTRA."""

from itertools import groupby
from typing import NamedTuple, Self

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from autorisk.batch import Layout, round_up_size
from autorisk.encoders.attention import compute_attention, to_attention_bias
from autorisk.encoders.declarations import BertDeclaration
from autorisk.encoders.layers import FastDropout
from autorisk.encoders.unpacking import compute_positions
from autorisk.plugins import Encoder, EncoderShape

_LAYER_NORM_EPSILON = 1e-12
# Bucket lengths per doubling. Padding dominates the cost on a CPU, and kernel launches do on a GPU.
_CPU_SIZES_PER_DOUBLING = 8
_GPU_SIZES_PER_DOUBLING = 2
_MAX_CPU_BUCKET_PAIRS = 2**17  # Query-key pairs in a bucket, so that its attention weights fit in the cache.


class LengthBuckets(NamedTuple):
    """The events of a batch as matrix rows, bucketed by sequence length and padded to the length of their bucket."""

    valid_masks: list[Tensor]  # For each bucket, [sequences, length]: false for padding.
    event_indices: Tensor  # [rows]: the index among the batch's events, or 0 for a padding row
    row_indices: Tensor  # [events]: the inverse of `event_indices`

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        """Bucket the non-empty sequences of `layout`, of which there must be at least one."""
        lengths = layout.sum_by_sequence(layout.valid.sum(1))
        starts = lengths.cumsum(0) - lengths
        sizes_per_doubling = _CPU_SIZES_PER_DOUBLING if lengths.is_cpu else _GPU_SIZES_PER_DOUBLING
        host_lengths = lengths.tolist()
        order = sorted((index for index, length in enumerate(host_lengths) if length), key=host_lengths.__getitem__)
        max_length = host_lengths[order[-1]]

        def compute_padded_length(sequence_index: int) -> int:
            return min(round_up_size(host_lengths[sequence_index], sizes_per_doubling), max_length)

        valid_masks = []
        bucket_event_indices = []
        for padded_length, group in groupby(order, compute_padded_length):
            positions = torch.arange(padded_length, device=lengths.device)
            sequence_indices = torch.tensor(list(group), device=lengths.device)
            bucket_size = max(1, _MAX_CPU_BUCKET_PAIRS // padded_length**2) if lengths.is_cpu else len(sequence_indices)
            for bucket in sequence_indices.split(bucket_size):
                valid_mask = positions < lengths[bucket, None]
                valid_masks.append(valid_mask)
                bucket_event_indices.append(((starts[bucket, None] + positions) * valid_mask).flatten())

        event_indices = torch.cat(bucket_event_indices)
        valid_rows = torch.cat([mask.flatten() for mask in valid_masks]).nonzero()[:, 0]
        row_indices = torch.empty_like(valid_rows).index_copy(0, event_indices[valid_rows], valid_rows)
        # Trailing padding rows limit the number of matrix shapes.
        padding_count = round_up_size(len(event_indices), 4 * sizes_per_doubling) - len(event_indices)
        return cls(valid_masks, functional.pad(event_indices, (0, padding_count)), row_indices)


class BertLayer(nn.Module):
    """A post-norm Transformer layer: full self-attention and a feed-forward network."""

    def __init__(self, shape: EncoderShape) -> None:
        super().__init__()
        width = shape.hidden
        self.head_count = shape.heads
        self.qkv = nn.Linear(width, 3 * width)
        self.output_projection = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width, _LAYER_NORM_EPSILON)
        self.feed_forward = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.output_norm = nn.LayerNorm(width, _LAYER_NORM_EPSILON)
        self.dropout = FastDropout(shape.dropout)

    def forward(self, rows: Tensor, valid_masks: list[Tensor]) -> Tensor:
        """Transform `rows`, shape [rows, hidden], which are laid out as described by `LengthBuckets.valid_masks`."""
        bucket_sizes = [mask.numel() for mask in valid_masks]
        *buckets, padding = self.qkv(rows).split([*bucket_sizes, len(rows) - sum(bucket_sizes)])
        outputs = [self._attend(bucket, mask) for bucket, mask in zip(buckets, valid_masks, strict=True)]
        attended = torch.cat([*outputs, padding[:, : rows.shape[1]]])
        rows = self.attention_norm(rows + self.dropout(self.output_projection(attended)))
        return self.output_norm(rows + self.dropout(self.feed_forward(rows)))

    def _attend(self, qkv: Tensor, valid_mask: Tensor) -> Tensor:
        query, key, value = rearrange(
            qkv,
            "(sequence position) (qkv head width) -> qkv (sequence head) position width",
            sequence=len(valid_mask),
            qkv=3,
            head=self.head_count,
        )
        bias = to_attention_bias(valid_mask).repeat_interleave(self.head_count, dim=0)[:, None]
        output = compute_attention(query, key, value, bias, self.dropout.p * self.training)
        return rearrange(
            output, "(sequence head) position width -> (sequence position) (head width)", head=self.head_count
        )


class Bert(BertDeclaration, Encoder):
    """BERT's encoder, with a feed-forward width of four times `hidden`."""

    normalised = True

    def __init__(self, shape: EncoderShape) -> None:
        super().__init__(shape)
        width = shape.embedding_width
        self.hidden_size = shape.hidden
        self.position_embeddings = nn.Embedding(1 + shape.max_events, width)  # One more for the [CLS] token.
        nn.init.normal_(self.position_embeddings.weight, std=0.1)  # The scale of the field embeddings.
        self.norm = nn.LayerNorm(width, _LAYER_NORM_EPSILON)
        self.dropout = FastDropout(shape.dropout)
        self.hidden_projection = nn.Identity() if width == shape.hidden else nn.Linear(width, shape.hidden)
        self.layers = nn.ModuleList(BertLayer(shape) for _ in range(shape.blocks))
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def forward(self, events: Tensor, layout: Layout) -> Tensor:
        event_slots = layout.valid.flatten().nonzero()[:, 0]
        output = events.new_zeros(layout.valid.numel(), self.hidden_size)
        if len(event_slots):
            buckets = LengthBuckets.from_layout(layout)
            row_slots = event_slots[buckets.event_indices]
            rows = events.flatten(0, 1).index_select(0, row_slots)
            rows = rows + self.position_embeddings(compute_positions(layout).flatten()[row_slots])
            states = self.through_layers(self.hidden_projection(self.dropout(self.norm(rows))), buckets.valid_masks)
            output = output.to(states.dtype).index_copy(0, event_slots, states.index_select(0, buckets.row_indices))
        return output.view(*layout.valid.shape, -1)
