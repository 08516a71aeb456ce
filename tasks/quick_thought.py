"""Quick Thought: a contrastive task that matches the events before a split point with the events after it."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from autorisk import ranks
from autorisk.batch import Batch, Encoded
from autorisk.plugins import FieldLossFunction, Task
from autorisk.tasks.declarations import QuickThoughtDeclaration

_MASKED_LOGIT = -1e4


class QuickThought(QuickThoughtDeclaration, Task):
    """A symmetric InfoNCE loss. Sequences 2i and 2i + 1 are a positive pair, and other users give the negatives."""

    settings: QuickThoughtDeclaration.Settings
    paired = True
    supports_unpaired_sequences = True
    supports_padding = True

    def __init__(self, hidden: int) -> None:
        super().__init__(hidden)
        self.head = nn.Linear(hidden, hidden)
        self.settings = self.Settings.parse({})

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """Mask identifying fields in the second sequence of each pair, where a device id would be a shortcut."""
        paired_count = len(batch.user) // 2 * 2 if batch.pair_count is None else 2 * batch.pair_count
        is_second_tile = (batch.layout.owner % 2 == 1) & (batch.layout.owner < paired_count)
        sources = []
        for source in batch.sources:
            fields = [
                field.with_mask(is_second_tile[source.slot // batch.layout.tile]) if field.is_identifying else field
                for field in source.fields
            ]
            sources.append(source._replace(fields=fields))
        # Padding repeats sequence 0 with a length of 0, which excludes it from the loss.
        pairs = (torch.arange(paired_count), batch.length[:paired_count])
        return batch._replace(sources=sources, targets={**batch.targets, "quick_thought": pairs})

    def forward(self, batch: Batch, encoded: Encoded, field_losses: FieldLossFunction) -> dict[str, Tensor]:
        """Return the loss, the top-1 matching accuracy, and the accuracy of a random guess (`chance`)."""
        sequence_indices, lengths = batch.targets["quick_thought"]
        users = batch.user.index_select(0, sequence_indices)
        with torch.autocast(encoded.vectors.device.type, enabled=False):
            projections = functional.normalize(self.head(encoded.vectors.index_select(0, sequence_indices)), dim=-1)
            if self.training:
                projections, users, lengths = ranks.all_gather(projections, users, lengths)
            logits = projections[0::2] @ projections[1::2].T / self.settings.temperature
        pair_users = users[0::2]
        is_valid_pair = (lengths[0::2] > 0) & (lengths[1::2] > 0)
        labels = torch.arange(len(pair_users), device=pair_users.device)
        is_negative = (pair_users[:, None] != pair_users) & is_valid_pair[:, None] & is_valid_pair
        logits = logits.masked_fill(~is_negative & (labels[:, None] != labels), _MASKED_LOGIT)

        weights = is_valid_pair / is_valid_pair.sum().clamp(min=1)
        transposed_logits = logits.T
        row_losses = functional.cross_entropy(logits, labels, reduction="none")
        column_losses = functional.cross_entropy(transposed_logits, labels, reduction="none")
        losses = (row_losses + column_losses) / 2
        return {
            "loss": (weights * losses).sum(),
            "accuracy": (weights * (logits.argmax(1) == labels)).sum(),
            "chance": (weights / (1 + is_negative.sum(1))).sum(),
        }
