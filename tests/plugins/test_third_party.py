"""Plugins that use only the public interface, including the hooks of release 0.1 (`for_model`, static `prepare`)."""

import numpy as np
import pytest
import torch
from torch import nn

import autorisk
from autorisk.batch import Codes, Encoded
from autorisk.encoders.unpacking import by_sequence
from autorisk.fields.table import TokenTable
from autorisk.options import Options
from autorisk.plugins import Encoder, Field, Readout, Task
from autorisk.registry import ENCODERS, FIELDS, READOUTS, TASKS
from tests.fixtures.builders import TINY_OVERRIDES, make_random_events, make_source_config, stack_vectors

pytestmark = pytest.mark.integration


class VocabularyField(Field):
    class Settings(Options):
        min_users: int = 1

    reads = "category"

    def fit(self, column):
        values = column.shared_values(self.settings.min_users).to_pylist()
        return {"values": values, "sample_size": len(column.sample()[0])}

    def restore(self, state):
        self.token_ids = {value: 2 + index for index, value in enumerate(state["values"])}

    @property
    def tokens(self):
        return 2 + len(self.token_ids)

    def encode(self, values):
        return Codes.of(np.array([self.token_ids.get(value, 1) for value in values.to_pylist()], np.int16))

    def count_unknown(self, codes):
        return int(codes.values.eq(1).sum())  # `eq` fails unless the codes are tensors.

    def embedding(self, width):
        return TokenTable(self.tokens, width)


class SignField(Field):
    reads = "number"
    ranked = True
    tokens = 4

    def fit(self, column):
        return {}

    def restore(self, state):
        pass

    def encode(self, values):
        return Codes.of(np.nan_to_num(np.sign(values.to_numpy(zero_copy_only=False)) + 2).astype(np.int16))

    def embedding(self, width):
        return TokenTable(4, width)


class DenseEncoder(Encoder):
    def __init__(self, settings):
        super().__init__(settings)
        self.layers = nn.ModuleList(nn.Linear(settings.hidden, settings.hidden) for _ in range(settings.blocks))

    def forward(self, events, layout):
        return by_sequence(lambda padded, valid_mask: self.through_layers(padded), events, layout)


class LengthTask(Task):
    paired = True

    @classmethod
    def for_model(cls, settings):
        task = cls(settings.hidden)
        task.head = nn.Linear(settings.hidden, 1)
        return task

    @staticmethod
    def prepare(batch, rng):
        return batch._replace(targets={**batch.targets, "length": batch.length.log1p()})

    def forward(self, batch, encoded, field_losses):
        errors = self.head(encoded.vectors)[:, 0] - batch.targets["length"]
        return {"loss": errors.square().mean(), "width": torch.tensor(encoded.events.shape[1])}


class CappedSumReadout(Readout):
    class Settings(Options):
        cap: float = 1.0

    def __init__(self, shape, counts=0):
        super().__init__(shape, counts)
        self.cap = shape.cap

    def forward(self, batch, events, encode):
        layout = batch.layout
        states = encode(events, layout)
        sums = layout.sum_by_sequence((states * layout.valid[..., None]).sum(1))[: len(batch.user)]
        return Encoded(states.flatten(0, 1), self.cap * sums.float().tanh())


@pytest.fixture(autouse=True)
def register_plugins(monkeypatch):
    plugins_by_registry = {
        FIELDS: {"vocabulary": VocabularyField, "sign": SignField},
        ENCODERS: {"dense": DenseEncoder},
        TASKS: {"length": LengthTask},
        READOUTS: {"capped_sum": CappedSumReadout},
    }
    for registry, plugins in plugins_by_registry.items():
        monkeypatch.setattr(registry, "_registered", {})
        for name, plugin_class in plugins.items():
            registry.register(name)(plugin_class)


def make_plugin_config(**model_settings):
    fields = {"kind": {"kind": "vocabulary", "min_users": 2}, "amount": "sign"}
    config = make_source_config(make_random_events(20), fields, time="time")
    return config | {"model": model_settings, "tasks": {"mlm": 1, "length": 1}}


@pytest.mark.parametrize("encoder", ["autorisk", "dense"])
def test_train_with_registered_plugins(tmp_path, encoder):
    run = autorisk.train(make_plugin_config(encoder=encoder), tmp_path / "run", TINY_OVERRIDES)
    assert run.summary["curve"][-1]["train_length_width"] == 32
    assert run.summary["unk_rate"] == {"s.kind": 0}
    assert run.task_weights("length") == {}
    assert len(np.unique(stack_vectors(run.embed()), axis=0)) == 20


def test_load_restores_readout_settings(tmp_path):
    autorisk.train(make_plugin_config(pooling="capped_sum", cap=0.25, sketch=False), tmp_path / "run", TINY_OVERRIDES)
    vectors = stack_vectors(autorisk.load(tmp_path / "run").embed())
    assert np.abs(vectors).max() == pytest.approx(0.25, abs=0.01)
