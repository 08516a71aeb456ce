"""Masked event modeling (MLM): predict every field of randomly selected events from their context."""

import numpy as np
import torch

from autorisk.batch import Batch, FieldBatch, SourceBatch
from autorisk.tasks.declarations import MlmDeclaration
from autorisk.tasks.event_prediction import EventPredictionTask, EventTargets, count_occupied_slots

# Fractions of the selected events that are masked, and replaced by a random event. The rest are unchanged, as in BERT.
MASK_FRACTION = 0.8
REPLACE_FRACTION = 0.1


class Mlm(MlmDeclaration, EventPredictionTask):
    """Predicts each selected event from the state of its own slot."""

    settings: MlmDeclaration.Settings
    targets_key = "mlm"

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Batch:
        sources = []
        targets = []
        for source in batch.sources:
            target_count = rng.binomial(count_occupied_slots(source), self.settings.share)
            selected_indices = rng.choice(len(source.slot), target_count, replace=False)
            sources.append(_corrupt_source(source, selected_indices, rng))
            targets.append(EventTargets.from_events(source, selected_indices))
        return batch._replace(sources=sources, targets={**batch.targets, self.targets_key: targets})


def _corrupt_source(source: SourceBatch, selected_indices: np.ndarray, rng: np.random.Generator) -> SourceBatch:
    """Mask most of the selected events, and replace some with random events of the same source."""
    event_count = len(source.slot)
    draws = rng.random(len(selected_indices))
    is_masked = np.zeros(event_count, bool)
    is_masked[selected_indices[draws < MASK_FRACTION]] = True
    replaced_indices = selected_indices[draws >= 1 - REPLACE_FRACTION]
    input_indices = np.arange(event_count)
    input_indices[replaced_indices] = rng.integers(max(1, event_count), size=len(replaced_indices))

    def corrupt_field(field: FieldBatch) -> FieldBatch:
        # Positional fields are not replaced: a time that is out of order would reveal the replacement.
        codes = field.codes if field.is_positional else field.codes.take(torch.from_numpy(input_indices))
        return field._replace(codes=codes).with_mask(torch.from_numpy(is_masked))

    return source.with_fields(corrupt_field)
