"""A recurrent encoder, as a baseline."""

import torch
from torch import Tensor, nn

from autorisk.batch import Layout
from autorisk.encoders.declarations import GruDeclaration
from autorisk.encoders.unpacking import by_sequence
from autorisk.plugins import Encoder, EncoderShape


class GruLayer(nn.Module):
    """A pre-norm residual GRU layer. It is bidirectional, because a masked event is predicted from both sides."""

    def __init__(self, shape: EncoderShape) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(shape.hidden)
        self.forward_gru = nn.GRU(shape.hidden, shape.hidden // 2, batch_first=True)
        self.backward_gru = nn.GRU(shape.hidden, shape.hidden // 2, batch_first=True)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, events: Tensor, valid_mask: Tensor) -> Tensor:
        """Transform `events`, shape [sequences, length, hidden]. `valid_mask` is false for the trailing padding."""
        positions = torch.arange(events.shape[1], device=events.device)
        lengths = valid_mask.sum(1, keepdim=True)
        reversal = torch.where(valid_mask, lengths - 1 - positions, positions)[..., None]  # Padding stays last.
        normalized = self.norm(events).float()
        # On a CPU the recurrent steps are too small to gain from bf16. On a GPU autocast would use unscaled fp16.
        with torch.autocast(events.device.type, enabled=False):
            forward_states = self.forward_gru(normalized)[0]
            backward_states = self.backward_gru(normalized.take_along_dim(reversal, 1))[0].take_along_dim(reversal, 1)
        return events + self.dropout(torch.cat([forward_states, backward_states], -1)).to(events.dtype)


class Gru(GruDeclaration, Encoder):
    """A stack of bidirectional GRU layers."""

    def __init__(self, shape: EncoderShape) -> None:
        super().__init__(shape)
        self.layers = nn.ModuleList(GruLayer(shape) for _ in range(shape.blocks))

    def forward(self, events: Tensor, layout: Layout) -> Tensor:
        return by_sequence(self.through_layers, events, layout)
