"""A token embedding with a weight-tied output layer, and a sum-mode embedding bag with a fast CPU backward pass."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional

from autorisk.batch import Codes
from autorisk.plugins import FieldEmbedding

MAX_FULL_SOFTMAX_TOKENS = 256  # A larger vocabulary uses a sampled softmax.
MAX_SAMPLED_CANDIDATES = 128


class TokenTable(FieldEmbedding):
    """An embedding table for a field with one token per event. Its weights are tied to the output layer of `loss`.

    Args:
        tokens: The vocabulary size.
        width: The embedding dimension.
    """

    supports_padding = True

    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(tokens, width) * 0.1)
        self.bias = nn.Parameter(torch.zeros(tokens)) if tokens <= MAX_FULL_SOFTMAX_TOKENS else None

    def forward(self, codes: Codes) -> Tensor:
        return self.weight.index_select(0, codes.values.long())

    def table_rows(self, codes: Codes) -> tuple[Tensor, Tensor] | None:
        return (self.weight, codes.values[:, None]) if codes.offsets is None else None

    def loss(self, hidden: Tensor, codes: Codes) -> Tensor:
        targets = codes.values.long()
        if self.bias is not None:
            return compute_token_losses(functional.linear(hidden, self.weight, self.bias), targets)
        event_count = len(targets)
        if not event_count:
            return hidden.sum(-1)
        # Sampled softmax with in-batch negatives: an event's candidates are the targets of its group of events. They
        # follow the unigram distribution, so the log-Q correction cancels the bias that a full softmax would need.
        group_size = next(size for size in range(MAX_SAMPLED_CANDIDATES, 0, -1) if event_count % size == 0)
        candidates = self.weight.index_select(0, targets).view(-1, group_size, self.weight.shape[1])
        logits = hidden.reshape(candidates.shape) @ candidates.transpose(1, 2)
        positions_in_group = torch.arange(event_count, device=targets.device) % group_size
        return compute_token_losses(logits.flatten(0, 1), positions_in_group)

    def use_full_softmax(self) -> None:
        self.bias = nn.Parameter(torch.zeros(len(self.weight)))

    @torch.no_grad()
    def start_from(self, vectors: Tensor, counts: Tensor) -> None:
        self.weight.mul_(0.1).add_(vectors)
        if self.bias is not None:
            smoothed_counts = counts + 1
            self.bias.copy_((smoothed_counts / smoothed_counts.sum()).log())


def compute_token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the unreduced cross-entropy of `logits`, shape [row_count, class_count], and `targets`."""
    return functional.cross_entropy(logits, targets, reduction="none")


def embedding_bag_sum(
    table: Tensor, indices: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """Sum rows of `table` for each bag, as `functional.embedding_bag(mode="sum")` does.

    Args:
        table: Shape [row_count, width].
        indices: Row indices, shape [bag_count, bag_size], or with `offsets` the concatenation of all bags.
        offsets: The start of each bag in `indices` and then the total length, shape [bag_count + 1].
        weights: A factor for each index, with the shape of `indices`. It receives no gradient.

    Returns:
        Shape [bag_count, width].
    """
    if offsets is None:
        offsets = torch.arange(len(indices) + 1, device=indices.device) * indices.shape[1]
    flat_indices = indices.flatten().long()
    flat_weights = None if weights is None else weights.flatten()
    if table.is_cpu:
        return _EmbeddingBagSum.apply(table, flat_indices, offsets, flat_weights)
    return _sum_bags(table.float(), flat_indices, offsets, flat_weights)


class _EmbeddingBagSum(torch.autograd.Function):
    """An embedding bag whose backward pass is a forward pass over the transposed bag-by-row incidence matrix.

    That is many times faster than torch's CPU backward pass, which accumulates one row at a time.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        ctx.save_for_backward(indices, offsets, weights)
        ctx.row_count = len(table)
        return _sum_bags(table.detach(), indices, offsets, weights)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None, None, None]:
        indices, offsets, weights = ctx.saved_tensors
        entries = np.ones(len(indices), bool) if weights is None else weights.numpy()
        shape = (len(output_gradient), ctx.row_count)
        incidence = sparse.csr_array((entries, indices.int().numpy(), offsets.int().numpy()), shape).tocsc()
        table_gradient = _sum_bags(
            output_gradient.contiguous(),
            indices=torch.from_numpy(incidence.indices),
            offsets=torch.from_numpy(incidence.indptr),
            weights=None if weights is None else torch.from_numpy(incidence.data),
        )
        return table_gradient, None, None, None


def _sum_bags(table: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    return functional.embedding_bag(
        indices, table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )
