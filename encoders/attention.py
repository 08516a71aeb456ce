"""Two efficient attention layers. In each, every event can reach every other at far below the cost of all pairs."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from autorisk.encoders.layers import PointwiseLinear, apply_dropout
from autorisk.encoders.tiles import MASKED_BIAS, TileMasks

_MASKED_SCORE_FP32 = -1e30
# A score that exceeds all preceding ones by this much makes their weights vanish in fp32.
_MAX_SCORE_INCREMENT = 20.0
_MIN_LOG_WEIGHT = -60.0
_SUBNORMAL_GUARD = 1e-20  # Added to attention weights, because subnormal products are slow on a CPU.
_MAX_TRANSPOSED_KEYS = 48  # A CPU softmax along rows this short is not vectorized, so it runs along columns.
_MAX_UNFUSED_KEYS = 2048  # Up to this, the fused CPU kernel is several times slower than matrix products.


class BlockAttention(nn.Module):
    """Hierarchical attention: local within each tile, then global among the mean-pooled tiles of a sequence."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        inner_width, head_width = _compute_widths(width, head_count)
        self.head_count = head_count
        self.split_sizes = [inner_width, head_width, head_width]  # Queries, keys, values.
        self.local_qkv = PointwiseLinear(width, sum(self.split_sizes))
        self.global_qkv = nn.Linear(inner_width, sum(self.split_sizes), bias=False)
        self.output_projection = _create_output_projection(inner_width, width)

    def forward(self, events: Tensor, masks: TileMasks) -> Tensor:
        local_output = self._attend_locally(events, masks)
        mean_weights = masks.valid / masks.valid.sum(1, keepdim=True).clamp(min=1)
        tile_means = (local_output * mean_weights[..., None].to(local_output.dtype)).sum(1)
        return self.output_projection(local_output + self._attend_globally(tile_means, masks)[:, None])

    def _attend_locally(self, events: Tensor, masks: TileMasks) -> Tensor:
        query, key, value = self.local_qkv(events).split(self.split_sizes, -1)
        return _attend_multi_query(query, key, value, masks.local_bias.mT)

    def _attend_globally(self, tile_means: Tensor, masks: TileMasks) -> Tensor:
        query, key_value = self.global_qkv(tile_means).split([self.split_sizes[0], sum(self.split_sizes[1:])], -1)
        query = masks.band.split_queries(query)
        key, value = masks.band.gather_keys(key_value).chunk(2, -1)
        return _attend_multi_query(query, key, value, masks.global_bias.mT).flatten(0, 1)[: len(tile_means)]


class CausalBlockAttention(BlockAttention):
    """An event attends to its tile up to itself, and through the tile means to all preceding tiles of its segment."""

    def forward(self, events: Tensor, masks: TileMasks) -> Tensor:
        local_output = self._attend_locally(events, masks)
        # The mean needs no padding mask: only a full tile has a successor in its segment that reads its mean.
        global_output = self._attend_globally(local_output.sum(1) / local_output.shape[1], masks)
        # A tile's mean includes future events of the tile, so each tile takes the global output of its predecessor.
        return self.output_projection(local_output + global_output.roll(1, 0)[:, None] * masks.is_continuation)


class FixedSizeAttention(nn.Module):
    """Learned queries pool a sequence into `memory_size` vectors, and each event then attends to those."""

    def __init__(self, width: int, head_count: int, memory_size: int) -> None:
        super().__init__()
        inner_width, head_width = _compute_widths(width, head_count)
        self.split_sizes = [inner_width, head_width, memory_size]  # Queries, values, pooling scores.
        self.input_projection = PointwiseLinear(width, sum(self.split_sizes))
        self.memory_keys = nn.Parameter(torch.randn(memory_size, head_width))  # Identify the memory vectors.
        self.output_projection = _create_output_projection(inner_width, width)

    def forward(self, events: Tensor, masks: TileMasks) -> Tensor:
        layout = masks.layout
        query, value, scores = self.input_projection(events).split(self.split_sizes, -1)

        # For each memory vector, a softmax over all events of a sequence, reduced within tiles and then across them.
        scores = scores.float() + to_attention_bias(layout.valid[..., None])
        tile_maxima = scores.detach().amax(1)
        sequence_indices = layout.owner[:, None].expand_as(tile_maxima)
        maxima = torch.full_like(tile_maxima, -torch.inf).scatter_reduce(0, sequence_indices, tile_maxima, "amax")
        weights = (scores - maxima[layout.owner][:, None]).exp()
        weighted_sums = layout.sum_by_sequence((weights.to(value.dtype).transpose(1, 2) @ value).float())
        weight_sums = layout.sum_by_sequence(weights.sum(1))
        # Not `clamp(min=1)`: the sum for a single event is exactly 1, where clamp has no gradient.
        memory = (weighted_sums / weight_sums.where(weight_sums > 0, 1)[..., None]).index_select(0, layout.owner)

        memory_key = (memory + self.memory_keys).to(value.dtype)
        return self.output_projection(_attend_multi_query(query, memory_key, memory.to(value.dtype)))


class CausalFixedSizeAttention(FixedSizeAttention):
    """Each memory vector is a softmax-weighted mean of past events, with its own exponential decay in real time.

    Decay multiplies all past weights by the same factor, so it is equivalent to adding `time * decay_rate` to each
    event's score. The layer is computed as chunked linear attention, which never forms the memory at each event.
    """

    decay_rates: Tensor  # [memory_size], in the inverse unit of `Layout.time`

    def __init__(self, width: int, head_count: int, memory_size: int) -> None:
        super().__init__(width, head_count, memory_size)
        self.register_buffer("decay_rates", torch.logspace(-1, 2, memory_size), persistent=False)

    def forward(self, events: Tensor, masks: TileMasks) -> Tensor:
        layout = masks.layout
        assert layout.time is not None
        query, value, scores = self.input_projection(events).split(self.split_sizes, -1)
        head_width = value.shape[-1]
        with torch.autocast(events.device.type, enabled=False):
            value = value.float().contiguous()
            query = rearrange(query.float(), "tile slot (head width) -> tile (head slot) width", width=head_width)
            memory_keys = (self.memory_keys * head_width**-0.5).expand(len(query), -1, -1)
            read_weights = (memory_keys @ query.mT).softmax(1)  # [tiles, memory_size, heads * tile_size]
            scores = scores.float().mT + self.decay_rates[:, None] * layout.time[:, None]
            carry, carry_scores = _compute_carry(scores, value, masks)

            write_weights = _exponentiate_causally(torch.cat([carry_scores, scores], dim=2))
            normalizers = write_weights.cumsum(2)[:, :, None, 1:]
            read_weights = (read_weights.unflatten(2, (-1, layout.tile)) * normalizers.reciprocal()).flatten(2)
            # [tiles, heads * queries, keys]. The entries of future keys may overflow to infinity, and are dropped.
            event_weights = (read_weights.mT @ write_weights[..., 1:]).float() + _SUBNORMAL_GUARD
            event_weights = event_weights.unflatten(1, (-1, layout.tile)).tril().flatten(1, 2)
            carry_weights = (read_weights * write_weights[..., :1]).float() + _SUBNORMAL_GUARD
            output = torch.baddbmm(event_weights @ value, carry_weights.mT, carry)
        output = rearrange(output, "tile (head slot) width -> tile slot (head width)", slot=layout.tile)
        return self.output_projection(output.to(events.dtype))


def _exponentiate_causally(scores: Tensor) -> Tensor:
    """Return float64 weights whose prefixes along the last axis have the softmax of the prefixes of `scores`.

    With decay, the scores of one tile can span thousands. So each rise of their running maximum is shortened to
    `_MAX_SCORE_INCREMENT`, after which the 33 scores of a tile and its carry fit the range of float64.
    """
    running_maxima = scores.detach().cummax(-1).values
    increments = running_maxima.diff().clamp(max=_MAX_SCORE_INCREMENT)
    first_offset = -_MAX_SCORE_INCREMENT * scores.shape[-1] / 2
    offsets = functional.pad(increments, (1, 0), value=first_offset).double().cumsum(-1)
    return ((scores - running_maxima).clamp(min=_MIN_LOG_WEIGHT) + offsets).exp()


def _compute_carry(scores: Tensor, value: Tensor, masks: TileMasks) -> tuple[Tensor, Tensor]:
    """Compute the memory at the end of each tile's predecessor, by a Hillis-Steele scan over the tiles.

    Args:
        scores: Pooling scores, shape [tiles, memory_size, tile_size].
        value: Shape [tiles, tile_size, head_width].
        masks: The causal masks of the batch.

    Returns:
        The memory, shape [tiles, memory_size, head_width], and the log of its softmax normalizer, shape
        [tiles, memory_size, 1]. They are zero and masked for the first tile of a segment.
    """
    layout = masks.layout
    log_normalizers = scores.logsumexp(2, keepdim=True)
    memory = (scores - log_normalizers).clamp(min=_MIN_LOG_WEIGHT).exp() @ value
    for level in range((min(layout.max_sequence_tiles or len(value), len(value)) - 1).bit_length()):
        stride = 2**level
        is_same_segment = functional.pad(layout.segment[stride:] == layout.segment[:-stride], (stride, 0))
        previous = log_normalizers.roll(stride, 0).where(is_same_segment[:, None, None], _MASKED_SCORE_FP32)
        memory = memory.lerp(memory.roll(stride, 0), (previous - log_normalizers).sigmoid())
        log_normalizers = log_normalizers.logaddexp(previous)
    carry_scores = log_normalizers.roll(1, 0).where(masks.is_continuation > 0, _MASKED_SCORE_FP32)
    return memory.roll(1, 0) * masks.is_continuation, carry_scores


def compute_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float = 0.0) -> Tensor:
    """Compute scaled dot-product attention with the fastest kernel for the device and the key count.

    Args:
        query: Shape [batch, queries, width].
        key: Shape [batch, keys, width].
        value: Shape [batch, keys, width].
        bias: Added to the scores. It broadcasts to [batch, queries, keys].
        dropout: Dropout probability of the attention weights.

    Returns:
        Shape [batch, queries, width].
    """
    key_count = key.shape[1]
    if not query.is_cpu or key_count > _MAX_UNFUSED_KEYS:
        mask = None if bias is None else bias.to(query.dtype).contiguous()[:, None]
        output = functional.scaled_dot_product_attention(query[:, None], key[:, None], value[:, None], mask, dropout)
        return output[:, 0]
    bias = query.new_zeros(1, 1, 1) if bias is None else bias.to(query.dtype)
    scale = query.shape[-1] ** -0.5
    if dropout or key_count > _MAX_TRANSPOSED_KEYS:
        return apply_dropout(torch.baddbmm(bias, query, key.mT, alpha=scale).softmax(2), dropout) @ value
    return torch.baddbmm(bias.mT, key * scale, query.mT).softmax(1).mT @ value


def to_attention_bias(is_allowed: Tensor) -> Tensor:
    """Convert a Boolean mask to an additive attention bias: 0 where `is_allowed`, else `MASKED_BIAS`."""
    return ~is_allowed * MASKED_BIAS


def _compute_widths(width: int, head_count: int) -> tuple[int, int]:
    """Return the total width of all heads, which is about half of `width`, and the width of one head."""
    head_width = max(1, width // (2 * head_count))
    return head_count * head_width, head_width


def _attend_multi_query(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute multi-query attention. All heads share `key` and `value`, so no tensor needs a per-head layout."""
    head_queries = query.reshape(len(query), -1, key.shape[-1])
    return compute_attention(head_queries, key, value, bias).reshape(query.shape)


def _create_output_projection(inner_width: int, width: int) -> nn.Linear:
    """Create a projection with small initial weights, so that an untrained residual block is close to the identity."""
    projection = PointwiseLinear(inner_width, width)
    nn.init.normal_(projection.weight, std=0.1 * inner_width**-0.5)
    return projection
