"""What a compiled step and a CUDA graph need, checked without a GPU."""

from contextlib import nullcontext

import pytest
import torch
from torch import Tensor

from autorisk.config import load_config
from autorisk.data.event_store import DiskEventStore
from autorisk.model.embedding_model import EmbeddingModel
from autorisk.model.settings import resolve_model_settings, resolve_tasks
from autorisk.training.pretrain_module import PretrainModule
from autorisk.training.samplers.causal import CausalSampler
from autorisk.training.samplers.window import WindowSampler
from autorisk.training.splits import compute_seen_until, split_users
from autorisk.utils.devices import move_to_device
from autorisk.utils.nested import list_leaves

for_each_architecture = pytest.mark.parametrize(
    "overrides",
    [
        ["tasks.next_event=1"],
        ["model.attention=fixed"],
        ["model.pooling=mean"],
        ["model.pooling=mean", "model.attention=fixed"],
    ],
    ids=" ".join,
)


def create_module_and_sampler(run, overrides):
    config = load_config(run.read_table_config(), overrides)
    store = DiskEventStore(run.run_directory.store_directory)
    settings = resolve_model_settings(config)
    featurizer = run.model.temporal_featurizer if settings.causal else None
    module = PretrainModule(EmbeddingModel(store.schema, settings, featurizer), resolve_tasks(config), [])
    training_users, _ = split_users(store, 0)
    tasks = list(module.tasks.values())
    assert module.supports_padding
    if not featurizer:
        return module, WindowSampler(store, training_users, config, tasks, 0)
    seen_until, _ = compute_seen_until(config, store)
    return module, CausalSampler(store, training_users, config, tasks, 0, None, featurizer, seen_until)


@for_each_architecture
@torch.no_grad()
def test_padding_equalizes_shapes_and_preserves_outputs(synthetic_run, overrides):
    module, sampler = create_module_and_sampler(synthetic_run, overrides)
    unpadded = sampler[1]
    sampler.enable_static_shapes()
    shapes = [[tensor.shape for tensor in list_leaves(sampler[index], Tensor)] for index in range(4)]
    assert shapes[0] == shapes[1] == shapes[2] == shapes[3]

    network = module.eval().model.network
    expected_vectors = network(unpadded).vectors
    torch.testing.assert_close(network(sampler[1]).vectors[: len(expected_vectors)], expected_vectors)
    expected = module(unpadded)
    metrics = module(sampler[1])
    for name in expected.keys() & {"forecast_loss", "quick_thought_loss"}:
        torch.testing.assert_close(metrics[name], expected[name])


@for_each_architecture
def test_step_avoids_host_synchronization(synthetic_run, overrides, monkeypatch):
    """The meta device takes the GPU code paths and has no data, so any read of a value raises."""
    module, sampler = create_module_and_sampler(synthetic_run, overrides)
    sampler.enable_static_shapes()
    batch = move_to_device(sampler[0], torch.device("meta"))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)  # The meta device has no autocast.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    module.to("meta")(batch)["loss"].backward()
    assert all(parameter.grad is not None for parameter in module.model.network.encoder.parameters())
