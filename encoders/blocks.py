"""The Auto Risk encoder, and its convolution-only and attention-only variants."""

import torch
from torch import Tensor, nn

from autorisk.batch import Layout
from autorisk.encoders.attention import (
    BlockAttention,
    CausalBlockAttention,
    CausalFixedSizeAttention,
    FixedSizeAttention,
)
from autorisk.encoders.declarations import AttentionOnlyDeclaration, AutoRiskDeclaration, ConvolutionOnlyDeclaration
from autorisk.encoders.layers import FastDropout, GatedConvolution, ParameterFreeLayerNorm, PointwiseLinear
from autorisk.encoders.tiles import TileMasks
from autorisk.encoders.unpacking import compute_positions
from autorisk.plugins import Encoder, EncoderShape

_COMPILED_RADIUS_TILES = 128  # With this attention radius, all typical batches have the same mask shape.
_POSITION_ENCODING_SCALE = 0.3


class ResidualBlock(nn.Module):
    """A sequence of pre-norm residual sublayers."""

    def __init__(self, sublayers: list[nn.Module], shape: EncoderShape) -> None:
        super().__init__()
        self.sublayers = nn.ModuleList(sublayers)
        # An affine transform would be redundant, because each sublayer begins with a linear map.
        self.norm = ParameterFreeLayerNorm(shape.embedding_width)
        self.dropout = FastDropout(shape.dropout)

    def forward(self, events: Tensor, masks: TileMasks) -> Tensor:
        for sublayer in self.sublayers:
            update = sublayer(self.norm(events).to(events.dtype), masks)
            events = self.dropout(update).add_(events)
        return events


class AutoRisk(AutoRiskDeclaration, Encoder):
    """Each block applies a convolution for local context and then attention for global context."""

    fixed_shape = True

    def __init__(self, shape: EncoderShape) -> None:
        super().__init__(shape)
        self.layers = nn.ModuleList(ResidualBlock(self.create_sublayers(shape), shape) for _ in range(shape.blocks))
        self.is_causal = shape.causal
        self.head_count = getattr(shape, "heads", 1)
        self.max_events = shape.max_events
        needs_projection = shape.embedding_width != shape.hidden and not shape.causal
        self.hidden_projection = (
            PointwiseLinear(shape.embedding_width, shape.hidden) if needs_projection else nn.Identity()
        )

    def create_sublayers(self, shape: EncoderShape) -> list[nn.Module]:
        """Create the residual sublayers of one block. Each is called with the events and their `TileMasks`."""
        return [GatedConvolution(shape.embedding_width, shape.kernel, shape.causal), _create_attention(shape)]

    def forward(self, events: Tensor, layout: Layout) -> Tensor:
        max_sequence_tiles = -(-self.max_events // layout.tile)
        min_radius = min(_COMPILED_RADIUS_TILES, max_sequence_tiles) if self.compiled else 1
        masks = TileMasks.from_layout(layout, events.dtype, self.is_causal, self.head_count, min_radius)
        return self.hidden_projection(self.through_layers(events, masks))


class ConvolutionOnly(ConvolutionOnlyDeclaration, AutoRisk):
    """Each block applies only the convolution."""

    def create_sublayers(self, shape: EncoderShape) -> list[nn.Module]:
        return [GatedConvolution(shape.embedding_width, shape.kernel, shape.causal)]


class AttentionOnly(AttentionOnlyDeclaration, AutoRisk):
    """Each block applies only attention. Sinusoidal position encodings supply the order of the events."""

    def create_sublayers(self, shape: EncoderShape) -> list[nn.Module]:
        return [_create_attention(shape)]

    def forward(self, events: Tensor, layout: Layout) -> Tensor:
        frequencies = torch.logspace(0, -4, events.shape[-1] // 2, device=events.device)
        angles = compute_positions(layout)[..., None] * frequencies
        position_encodings = torch.cat([angles.sin(), angles.cos()], -1).to(events.dtype)
        return super().forward(events + _POSITION_ENCODING_SCALE * position_encodings, layout)


def _create_attention(shape: EncoderShape) -> nn.Module:
    if shape.attention == "fixed":
        fixed_size_class = CausalFixedSizeAttention if shape.causal else FixedSizeAttention
        return fixed_size_class(shape.embedding_width, shape.heads, shape.slots)
    block_class = CausalBlockAttention if shape.causal else BlockAttention
    return block_class(shape.embedding_width, shape.heads)
