"""Read-outs: modules that pool the encoder states of a sequence into one vector."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from autorisk.batch import TILE_SIZE, Batch, Codes, CutoffBatch, Encoded, Layout, apply_with_padded_rows
from autorisk.encoders.declarations import (
    ClsTokenDeclaration,
    CutoffReadoutDeclaration,
    MeanPoolingDeclaration,
    NoEncoderDeclaration,
    TfidfTextPoolingDeclaration,
)
from autorisk.encoders.layers import FastDropout, apply_linear
from autorisk.plugins import EncodeFunction, Encoder, EncoderShape, Readout

_MAX_UNSCALED_COUNT_FEATURES = 50
# These bound the standardized count features, so that a rare value cannot dominate the others.
_STD_EPSILON = 0.05
_MAX_Z_SCORE = 6.0


class CutoffReadout(CutoffReadoutDeclaration, Readout):
    """An MLP that computes a vector at each cut-off from the preceding encoder states and their decayed counts.

    Its state inputs are the last state before the cut-off, the mean state before it, and the mean state of the events
    that are not on the timeline. Only the counts depend on the cut-off time, so one encoder pass serves any number of
    cut-offs.
    """

    supports_padding = True
    count_mean: Tensor
    count_inverse_std: Tensor

    def __init__(self, shape: EncoderShape, counts: int = 0) -> None:
        """`counts` is the number of decayed count features."""
        super().__init__(shape)
        mlp_width = 2 * shape.hidden
        self.split_sizes = [mlp_width, shape.hidden]  # The hidden layer and the skip connection.
        self.register_buffer("count_mean", torch.zeros(counts))
        self.register_buffer("count_inverse_std", torch.ones(counts))
        self.decayed_count_projection = nn.Linear(counts, sum(self.split_sizes))
        # Adam's step size is the same for every weight, so the output noise grows with the number of inputs.
        # Scaling the counts down lowers the effective learning rate of their weights.
        self.count_gain = min(1.0, _MAX_UNSCALED_COUNT_FEATURES / counts) ** 0.75
        nn.init.normal_(self.decayed_count_projection.weight, std=0.3 * counts**-0.5 / self.count_gain)
        self.state_projection = nn.Linear(3 * shape.embedding_width, mlp_width, bias=False)
        self.output_projection = nn.Linear(mlp_width, shape.hidden)
        self.dropout = FastDropout(shape.readout_dropout)

    def start_from(self, batches: Sequence[Batch]) -> None:
        """Fit the standardization of the count features."""
        cutoff_batches = [batch.cut_offs for batch in batches if batch.cut_offs]
        counts = torch.cat([cutoffs.counts for cutoffs in cutoff_batches if cutoffs.counts is not None])
        self.count_mean.copy_(counts.mean(0))
        self.count_inverse_std.copy_(1 / (counts.std(0, correction=0) + _STD_EPSILON))

    def forward(self, batch: Batch, events: Tensor, encode: EncodeFunction) -> Encoded:
        cutoffs = batch.cut_offs
        assert cutoffs and cutoffs.counts is not None
        states = encode(events, batch.layout)
        # The counts are not concatenated with the states, so that the backward pass skips their gradient.
        counts = (cutoffs.counts - self.count_mean).mul_(self.count_inverse_std).clamp_(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        counts = counts.mul_(self.count_gain).to(events.dtype)
        pooled_states = _pool_states_at_cutoffs(cutoffs, states.float(), batch.layout)
        vectors = apply_with_padded_rows(self._apply_mlp, counts, pooled_states)
        # Tasks expect event states of width `hidden`.
        padded_states = functional.pad(states.flatten(0, 1), (0, vectors.shape[1] - states.shape[2]))
        return Encoded(padded_states, vectors.index_select(0, cutoffs.last_cutoff_index), vectors)

    def _apply_mlp(self, counts: Tensor, pooled_states: Tensor) -> Tensor:
        count_layer = self.decayed_count_projection
        projected_counts = apply_linear(self.dropout(counts), count_layer.weight, count_layer.bias)
        hidden, skip_connection = projected_counts.split(self.split_sizes, dim=1)
        hidden = functional.gelu(hidden + apply_linear(pooled_states, self.state_projection.weight))
        vectors = skip_connection + self.output_projection(self.dropout(hidden))
        return functional.layer_norm(vectors.float(), vectors.shape[1:])


def _pool_states_at_cutoffs(cutoffs: CutoffBatch, states: Tensor, layout: Layout) -> Tensor:
    """Pool `states`, shape [tiles, tile_size, width], into [cutoffs, 3 * width].

    The columns are the last timeline state before the cut-off, the mean timeline state before it, and the mean state
    of the events that are not on the timeline. Each is zero if there is no such event.
    """
    last_slots = cutoffs.slot.clamp(min=0)
    has_events = (cutoffs.slot >= 0).float()[:, None]
    last_tiles = last_slots // layout.tile
    first_tiles = torch.searchsorted(layout.segment, layout.segment)
    with torch.autocast(states.device.type, enabled=False):
        prefix_mask = states.new_ones(layout.tile, layout.tile).tril_() * layout.valid[:, None].float()
        local_prefix_sums = prefix_mask @ states
    tile_sums = local_prefix_sums[:, -1]

    # This sum runs over the whole batch. In float64, its rounding does not make a vector depend on other sequences.
    # It runs along the last axis, because a GPU scans any other axis serially.
    batch_prefix_sums = functional.pad(tile_sums[:-1].T.double().cumsum(1), (1, 0)).T
    segment_prefix_sums = (batch_prefix_sums - batch_prefix_sums.index_select(0, first_tiles)).float()
    sums = segment_prefix_sums.index_select(0, last_tiles) + local_prefix_sums.flatten(0, 1).index_select(0, last_slots)
    slot_counts = last_slots + 1 - layout.tile * first_tiles[last_tiles]
    mean_states = sums * (has_events / slot_counts[:, None])

    untimed_counts = layout.sum_by_sequence(layout.valid.sum(1) * cutoffs.is_untimed_tile).clamp(min=1)
    untimed_means = layout.sum_by_sequence(tile_sums * cutoffs.is_untimed_tile[:, None]) / untimed_counts[:, None]
    last_states = states.flatten(0, 1).index_select(0, last_slots) * has_events
    return torch.cat([last_states, mean_states, untimed_means.index_select(0, cutoffs.sequence_index)], dim=1)


class MeanPooling(MeanPoolingDeclaration, Readout):
    """The vector is the mean of the event states."""

    supports_padding = True

    def forward(self, batch: Batch, events: Tensor, encode: EncodeFunction) -> Encoded:
        states = encode(events, batch.layout)
        return Encoded(states.flatten(0, 1), pool_mean(states, batch.layout, batch.length))


def pool_mean(states: Tensor, layout: Layout, lengths: Tensor) -> Tensor:
    """Average the states of each sequence.

    Args:
        states: Shape [tiles, tile_size, hidden].
        layout: The layout of `states`.
        lengths: Event counts, shape [sequences].

    Returns:
        Shape [sequences, hidden], in fp32. The row of an empty sequence is zero.
    """
    tile_sums = (states * layout.valid[..., None].to(states.dtype)).sum(1).float()
    return layout.sum_by_sequence(tile_sums)[: len(lengths)] / lengths.clamp(min=1)[:, None]


class ClsToken(ClsTokenDeclaration, Readout):
    """The vector is the state of a learned [CLS] token that is prepended to each sequence, as in BERT."""

    def __init__(self, shape: EncoderShape, counts: int = 0) -> None:
        super().__init__(shape)
        self.token = nn.Parameter(0.1 * torch.randn(shape.embedding_width))

    def forward(self, batch: Batch, events: Tensor, encode: EncodeFunction) -> Encoded:
        layout = batch.layout
        sequence_count = len(batch.user)
        sequence_indices = torch.arange(sequence_count, device=events.device)
        # Each token gets a separate tile, which the stable sort moves in front of the other tiles of its sequence.
        tile_sequence_indices, order = torch.cat([sequence_indices, layout.owner]).sort(stable=True)
        token_valid = layout.valid.new_zeros(sequence_count, TILE_SIZE)
        token_valid[:, 0] = True
        token_tiles = self.token.to(events.dtype).expand(sequence_count, *events.shape[1:])
        valid = torch.cat([token_valid, layout.valid])[order]
        segments = torch.cat([-1 - sequence_indices, layout.segment])[order]
        tiles = torch.cat([token_tiles, events]).index_select(0, order)
        states = encode(tiles, Layout(valid, tile_sequence_indices, segments)).index_select(0, order.argsort())
        return Encoded(states[sequence_count:].flatten(0, 1), states[:sequence_count, 0].float())


class NoEncoder(NoEncoderDeclaration, Encoder):
    """`encoder: none`, the identity, for a read-out that uses no states."""

    def forward(self, events: Tensor, layout: Layout) -> Tensor:
        return events


class TfidfTextPooling(TfidfTextPoolingDeclaration, Readout):
    """The vector concatenates, for each field with pretrained text vectors, their TF-IDF-weighted mean."""

    learned = False

    def forward(self, batch: Batch, events: Tensor, encode: EncodeFunction) -> Encoded:
        with torch.autocast(events.device.type, enabled=False):
            field_means = [
                _pool_text_vectors(field.codes, batch.layout.owner_of(source.slot), len(batch.user))
                for source in batch.sources
                for field in source.fields
                if field.codes.vectors is not None
            ]
        return Encoded(events.flatten(0, 1), torch.cat(field_means, dim=1))


def _pool_text_vectors(codes: Codes, sequence_indices: Tensor, sequence_count: int) -> Tensor:
    """Return the weighted mean text vector of each sequence, or zeros if it has no tokens.

    The last column of `codes.vectors` is the weight: the total IDF of the text's tokens.
    """
    assert codes.vectors is not None and codes.rows is not None
    vectors = codes.vectors[:, :-1].double()
    weights = codes.vectors[codes.rows, -1].double()
    weight_sums = weights.new_zeros(sequence_count).index_add(0, sequence_indices, weights).clamp(min=1)
    weights = weights / weight_sums[sequence_indices]
    offsets = torch.searchsorted(sequence_indices, torch.arange(sequence_count, device=sequence_indices.device))
    return functional.embedding_bag(codes.rows, vectors, offsets, mode="sum", per_sample_weights=weights).float()
