"""Next-event prediction: from the state of each slot, predict every field of an event in the following slot."""

import numpy as np

from autorisk.batch import Batch
from autorisk.tasks.declarations import NextEventDeclaration
from autorisk.tasks.event_prediction import EventPredictionTask, EventTargets, count_occupied_slots


class NextEvent(NextEventDeclaration, EventPredictionTask):
    """The autoregressive objective of a language model, on the events of the timeline."""

    settings: NextEventDeclaration.Settings
    targets_key = "next_event"

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Batch:
        assert batch.cut_offs
        layout = batch.layout
        has_predecessor = np.repeat(~batch.cut_offs.is_untimed_tile.numpy(), layout.tile)
        has_predecessor[layout.segment.numpy() * layout.tile] = False  # A segment's id is the index of its first tile.
        targets = []
        for source in batch.sources:
            candidates = np.flatnonzero(has_predecessor.take(source.slot.numpy()))
            target_count = min(len(candidates), round(self.settings.share * count_occupied_slots(source)))
            targets.append(EventTargets.from_events(source, rng.choice(candidates, target_count, replace=False), -1))
        return batch._replace(targets={**batch.targets, self.targets_key: targets})
