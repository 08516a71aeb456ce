"""Supervised pretraining: a linear classifier for each target, on the vector of a labeled sequence."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from autorisk import ranks
from autorisk.batch import Batch, Encoded
from autorisk.plugins import FieldLossFunction, Task, TaskContext
from autorisk.tasks.declarations import SupervisedDeclaration


class Supervised(SupervisedDeclaration, Task):
    """Predicts each target from sequences that end before the cut-off of a labeled sample."""

    labelled = True
    supports_padding = True

    def __init__(self, hidden: int, class_counts: Sequence[int] = ()) -> None:
        super().__init__(hidden)
        self.heads = nn.ModuleList(nn.Linear(hidden, class_count) for class_count in class_counts)

    @classmethod
    def create(cls, context: TaskContext) -> Self:
        return cls(context.shape.hidden, context.classes)

    def forward(self, batch: Batch, encoded: Encoded, field_losses: FieldLossFunction) -> dict[str, Tensor]:
        """Return the cross-entropy, averaged over the targets.

        `batch.targets["labels"]` holds class indices of shape [sequences, targets], negative where there is no label.
        """
        target_losses = []
        for head, labels in zip(self.heads, batch.targets["labels"].T, strict=True):
            loss_mask = (labels >= 0) & (batch.length > 0)
            losses = functional.cross_entropy(head(encoded.vectors).float(), labels.clamp(min=0), reduction="none")
            target_losses.append(ranks.mean((losses * loss_mask).sum(), loss_mask.sum(), self.training))
        return {"loss": torch.stack(target_losses).mean()}
