"""Embedding modules that pool the subword tokens of a text into one vector per event."""

from functools import partial

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from autorisk.batch import Codes, apply_with_padded_rows
from autorisk.fields.table import TokenTable, embedding_bag_sum

_PHRASE_WIDTH = 32
_KERNEL_SIZE = 3


class MeanTextEmbedding(TokenTable):
    """The mean of the token embeddings, plus a projection of the pretrained vector if the codes have one."""

    pretrained_projection: nn.Linear

    def add_pretrained_projection(self, pretrained_width: int) -> None:
        """Create the layer that projects pretrained vectors of `pretrained_width` dimensions."""
        self.pretrained_projection = nn.Linear(pretrained_width, self.weight.shape[1])

    def forward(self, codes: Codes) -> Tensor:
        assert codes.offsets is not None
        means = embedding_bag_sum(self.weight, codes.values, codes.offsets) / codes.offsets.diff()[:, None]
        if codes.vectors is None or codes.rows is None:
            return means
        vectors = codes.vectors[:, :-1]  # The last column is the text's IDF weight.
        normalized = functional.layer_norm(vectors, vectors.shape[1:])
        projected = apply_with_padded_rows(self.pretrained_projection, normalized)
        return means + projected.float().index_select(0, codes.rows)

    def loss(self, hidden: Tensor, codes: Codes) -> Tensor:
        """Predict one random token of each text: a cheap, unbiased estimate of the bag-of-words loss."""
        assert codes.offsets is not None
        lengths = codes.offsets.diff()
        positions = torch.randint(2**31, lengths.shape, device=lengths.device) % lengths
        return super().loss(hidden, Codes(codes.values[codes.offsets[:-1] + positions]))


class ConvTextEmbedding(MeanTextEmbedding):
    """Adds word order to the mean embedding: a mean-pooled convolution of size 3 over low-dimensional embeddings."""

    def __init__(self, token_count: int, width: int) -> None:
        super().__init__(token_count, width)
        # The additional last row is the padding at both ends of a text.
        self.phrase_embedding = nn.Parameter(torch.randn(token_count + 1, _PHRASE_WIDTH))
        self.convolution = nn.Linear(_KERNEL_SIZE * _PHRASE_WIDTH, _PHRASE_WIDTH)
        self.phrase_projection = nn.Linear(_PHRASE_WIDTH, width, bias=False)
        nn.init.normal_(self.phrase_projection.weight, std=0.02)

    def forward(self, codes: Codes) -> Tensor:
        assert codes.offsets is not None
        positions = torch.arange(len(codes.values), device=codes.values.device)
        table: Tensor = self.phrase_embedding
        indices = codes.values.long()
        if len(indices) < len(table):  # A table with one row per token occurrence is smaller.
            table = torch.cat([table.index_select(0, indices), table[-1:]])
            indices = positions
        padding_index = len(table) - 1
        previous_indices = indices.roll(1).index_fill_(0, codes.offsets[:-1], padding_index)
        next_indices = indices.roll(-1).index_fill_(0, codes.offsets[1:] - 1, padding_index)
        tap_indices = torch.stack(
            [_KERNEL_SIZE * previous_indices, _KERNEL_SIZE * indices + 1, _KERNEL_SIZE * next_indices + 2], dim=1
        )
        activations = embedding_bag_sum(self._compute_tap_outputs(table), tap_indices).relu_()
        phrase_means = embedding_bag_sum(activations, positions, codes.offsets) / codes.offsets.diff()[:, None]
        return super().forward(codes) + apply_with_padded_rows(self.phrase_projection, phrase_means)

    def _compute_tap_outputs(self, table: Tensor) -> Tensor:
        """Apply each kernel tap to each row of `table`: row `3 * i + k` of the result is tap k applied to row i.

        Tokens repeat within a batch, so this needs far fewer products than convolving each text.
        """
        weight = rearrange(self.convolution.weight, "out (tap width) -> (tap out) width", tap=_KERNEL_SIZE)
        bias = self.convolution.bias.repeat(_KERNEL_SIZE) / _KERNEL_SIZE
        apply_taps = partial(functional.linear, weight=weight, bias=bias)
        return apply_with_padded_rows(apply_taps, table).view(-1, _PHRASE_WIDTH)
