import numpy as np

import autorisk
from autorisk.config import load_config
from autorisk.training.samplers.window import WindowSampler
from tests.fixtures.builders import make_source_config
from tests.fixtures.stores import build_test_store


def build_sampler(directory, config, tasks, *overrides):
    """Return a store and a sampler over all its users."""
    store = build_test_store(config, directory)
    return store, WindowSampler(store, np.arange(len(store.user_ids)), load_config(config, overrides), tasks, stream=0)


def train_and_validate(directory, rows, fields, step_count):
    """Train a small non-causal model, and return its final validation metrics."""
    overrides = ["model.hidden=32", "model.blocks=1", "model.max_events=32", "train.batch_events=2048", "train.lr=0.01"]
    overrides.append(f"train.max_steps={step_count}")
    run = autorisk.train(make_source_config(rows, fields), directory / str(step_count), overrides)
    return {key.removeprefix("validation_"): value for key, value in run.summary["curve"][-1].items()}
