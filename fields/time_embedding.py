"""The embedding module of the `time` field kind."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from autorisk.batch import Codes
from autorisk.fields.table import compute_token_losses, embedding_bag_sum
from autorisk.plugins import FieldEmbedding


class TimeEmbedding(FieldEmbedding):
    """Sums the embeddings of a time's components, which have consecutive row ranges in one table.

    Args:
        component_sizes: The vocabulary size of each column of the codes.
        age_index: The index of the component that depends on the cutoff.
        width: The embedding dimension.
    """

    supports_padding = True
    component_offsets: Tensor

    def __init__(self, component_sizes: list[int], age_index: int, width: int) -> None:
        super().__init__()
        self.places = sum(component_sizes)
        self.weight = nn.Parameter(torch.randn(self.places, width) * 0.1)
        self.bias = nn.Parameter(torch.zeros(self.places))
        self._component_sizes = component_sizes
        self._age_index = age_index
        self._active_components = list(range(len(component_sizes)))
        self.register_buffer("component_offsets", torch.tensor([0, *component_sizes[:-1]]).cumsum(0), persistent=False)

    def forward(self, codes: Codes) -> Tensor:
        return embedding_bag_sum(*self.table_rows(codes))

    def table_rows(self, codes: Codes) -> tuple[Tensor, Tensor]:
        indices = self.rhythm_rows(codes)
        if self._age_index not in self._active_components:
            indices = torch.cat([indices[:, : self._age_index], indices[:, self._age_index + 1 :]], dim=1)
        return self.weight, indices

    def rhythm_rows(self, codes: Codes) -> Tensor:
        return codes.values + self.component_offsets

    def ignore_cut_off(self) -> None:
        self._active_components.remove(self._age_index)

    def loss(self, hidden: Tensor, codes: Codes) -> Tensor:
        logits = functional.linear(hidden, self.weight, self.bias).split(self._component_sizes, dim=-1)
        targets = codes.values.long()
        losses = [compute_token_losses(logits[index], targets[:, index]) for index in self._active_components]
        return torch.stack(losses).mean(0)
