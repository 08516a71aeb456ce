"""The shared base of the tasks that predict the fields of selected events from encoder states."""

from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from autorisk import ranks
from autorisk.batch import Batch, Codes, Encoded, SourceBatch, round_up_size
from autorisk.plugins import EncoderShape, FieldLossFunction, Task


class EventTargets(NamedTuple):
    """The events of one source to predict, padded with repeats to limit the number of shapes."""

    slots: Tensor  # [targets]: the slot whose state makes the prediction
    codes: list[Codes]  # The original codes of each field.
    loss_mask: Tensor  # [targets]: false for padding

    @classmethod
    def from_events(cls, source: SourceBatch, event_indices: np.ndarray, slot_offset: int = 0) -> Self:
        """Select the events at `event_indices`, each predicted from the slot `slot_offset` after its own.

        The indices must be shuffled, because the sampled softmax takes its negatives from adjacent targets.
        """
        target_count = round_up_size(len(event_indices))
        indices = torch.from_numpy(np.resize(event_indices, target_count))
        slots = source.slot.numpy().take(indices.numpy()) + slot_offset
        loss_mask = np.arange(target_count) < len(event_indices)
        codes = [field.codes.take(indices) for field in source.fields]
        return cls(torch.from_numpy(slots), codes, torch.from_numpy(loss_mask))


def count_occupied_slots(source: SourceBatch) -> int:
    """Return the number of distinct slots of the source's events."""
    slots = source.slot.numpy()
    return int(np.count_nonzero(slots[1:] != slots[:-1])) + bool(len(slots))


class EventPredictionTask(Task):
    """Predicts each field of the target events, with output weights tied to the field's embedding table.

    A subclass's `prepare` stores one `EventTargets` for each source in `batch.targets[targets_key]`.
    """

    targets_key: ClassVar[str]
    supports_padding = True

    def __init__(self, hidden: int, embedding_width: int | None = None, use_bert_head: bool = False) -> None:
        super().__init__(hidden)
        width = embedding_width or hidden
        epsilon = 1e-12 if use_bert_head else 1e-5
        self.head = nn.Sequential(nn.Linear(hidden, width), nn.GELU(), nn.LayerNorm(width, epsilon))
        self.output_scale = 1.0 if use_bert_head else width**-0.5
        self.settings = self.Settings.parse({})

    @classmethod
    def for_model(cls, shape: EncoderShape) -> Self:
        return cls(shape.hidden, shape.embedding_width, shape.mlm_head == "bert")

    def forward(self, batch: Batch, encoded: Encoded, field_losses: FieldLossFunction) -> dict[str, Tensor]:
        source_targets: list[EventTargets] = batch.targets[self.targets_key]
        loss_mask = torch.cat([targets.loss_mask for targets in source_targets])
        losses = []
        for source_index, targets in enumerate(source_targets):
            states = self.head(encoded.events.index_select(0, targets.slots)) * self.output_scale
            losses.append(field_losses(source_index, states, targets.codes))
        return {"loss": ranks.mean((torch.cat(losses) * loss_mask).sum(), loss_mask.sum(), self.training)}
