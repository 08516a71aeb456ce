"""Conversion of per-event features to weighted rows of an embedding table, on the model's device."""

import torch
from torch import Tensor, nn

from autorisk.batch import FieldBatch
from autorisk.model.inputs.event_features import (
    ANCHOR_RANKS,
    EMBEDDING_ROWS_PER_AMOUNT,
    EventFeatureTensors,
    EventFeaturizer,
)

_MAX_ASINH_AMOUNT = 8


class ContextLookups(nn.Module):
    """An amount interpolates between the rows of two anchor ranks, and adds a row weighted by its asinh.

    A novelty adds one row. The module has no parameters.
    """

    anchor_ranks: Tensor

    def __init__(self, featurizer: EventFeaturizer) -> None:
        super().__init__()
        self.row_count = featurizer.embedding_row_count
        # The novelty columns are the last count columns, and their embeddings are the last rows of the table.
        self._first_novelty_group = 2 + len(featurizer.category_fields)
        self._novelty_row_offset = featurizer.embedding_row_count - featurizer.count_column_count
        self.register_buffer("anchor_ranks", torch.tensor(ANCHOR_RANKS), persistent=False)

    def forward(self, context: FieldBatch) -> tuple[Tensor, Tensor]:
        """Return the table rows and their weights, both of shape [events, lookups]. A masked event has zero weights."""
        events = EventFeatureTensors.from_codes(context.codes)
        ranks = events.ranks.contiguous()
        lower_anchors = torch.bucketize(ranks, self.anchor_ranks[1:-1], right=True)
        upper_weights = (ranks - self.anchor_ranks.take(lower_anchors)) / self.anchor_ranks.diff().take(lower_anchors)
        magnitudes = events.scaled_amounts.asinh().clamp(-_MAX_ASINH_AMOUNT, _MAX_ASINH_AMOUNT) / 2
        first_rows = events.amount_columns.long() * EMBEDDING_ROWS_PER_AMOUNT
        lower_rows = first_rows + lower_anchors
        novelty_rows = events.count_columns[:, self._first_novelty_group :].long() + self._novelty_row_offset
        rows = torch.cat([lower_rows, lower_rows + 1, first_rows + len(ANCHOR_RANKS), novelty_rows], dim=1)
        weights = torch.cat([1 - upper_weights, upper_weights, magnitudes, ranks.new_ones(novelty_rows.shape)], dim=1)
        weights = weights.nan_to_num()  # A missing amount adds nothing.
        return rows, weights if context.mask is None else weights * ~context.mask[:, None]
