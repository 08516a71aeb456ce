"""`autorisk train`: validate a config, build its event store, pretrain a model and save it."""

import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Lazy, so that an error in the config is reported without waiting for torch.
lazy import numpy as np

from autorisk.api.validate_config import validate_config
from autorisk.artifacts.run_directory import RunDirectory
from autorisk.config import Config, ConfigLike, load_config
from autorisk.config.paths import is_url
from autorisk.errors import InputError
from autorisk.utils.serialization import write_json
lazy from autorisk.api.reuse_model import inherit_network_settings, reuse_model
lazy from autorisk.api.run import Run, RunLike, load
lazy from autorisk.api.validate_data import validate_samples_against_events, validate_samples_table
lazy from autorisk.artifacts.model_artifacts import ModelArtifacts
lazy from autorisk.artifacts.model_directory import save_model
lazy from autorisk.data.build import prepare_training_store
lazy from autorisk.data.event_store import DiskEventStore
lazy from autorisk.data.schema import FittedSource
lazy from autorisk.downstream.feature_extractor import fit_aggregates, save_aggregates
lazy from autorisk.drift.fitting import fit_event_references
lazy from autorisk.drift.reference import save_references
lazy from autorisk.fields.text.adapter import use_text_adapter
lazy from autorisk.reporting.model_card import describe_provenance, write_model_card
lazy from autorisk.training.distributed import run_as_main_process, run_worker
lazy from autorisk.training.pretrain import pretrain
lazy from autorisk.training.text_adaptation import adapt_text_encoder
lazy from autorisk.utils.devices import select_device, use_device

logger = logging.getLogger(__name__)


def train(
    config: ConfigLike,
    out: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    start_from: RunLike | None = None,
    pretrained: RunLike | None = None,
) -> Run:
    """Build the event store, pretrain the model and save it. The same call resumes an interrupted run.

    Args:
        config: A YAML file, or a dict of the same structure in which a `path` may be a pandas or Arrow table.
        out: The run directory, by default `runs/` followed by the name of the config file.
        overrides: Changes to the config, such as `train.max_steps=100`.
        start_from: A previous run whose model provides the initial weights.
        pretrained: A previous run whose vocabulary and network are taken unchanged, for other samples and targets.
    """
    if start_from and pretrained:
        raise InputError("--from and --pretrained: pass only one of them")
    if is_url(out):
        raise InputError(f"{out}: a run needs a file system; give a directory as --out, and upload it afterwards")
    default_name = Path(config).stem if isinstance(config, str | os.PathLike) else "run"
    run_directory = RunDirectory(out or Path("runs", default_name))
    previous_run_path = load(start_from).path if start_from else None
    is_torchrun_worker = int(os.environ.get("RANK", "0")) > 0 and int(os.environ.get("WORLD_SIZE", "1")) > 1
    if pretrained:
        base = load(pretrained)
        new_config = inherit_network_settings(load_config(config, overrides), base)
        with run_directory.claim_for_training(new_config) as stored_config:
            validate_config(stored_config)
            reuse_model(stored_config, run_directory, base)
    elif is_torchrun_worker:
        run_worker(run_directory, previous_run_path)
    else:
        with run_directory.claim_for_training(load_config(config, overrides)) as stored_config:
            validate_config(stored_config)
            _run_training(stored_config, run_directory, previous_run_path)
    return load(run_directory.path)


def _run_training(config: Config, run_directory: RunDirectory, previous_run_path: Path | None) -> None:
    select_device(config.train.device)  # raises for an unavailable device before any data is read
    previous_model = ModelArtifacts(previous_run_path) if previous_run_path else None
    store, summary = _prepare_store(config, run_directory, previous_model.schema if previous_model else [])
    aggregates = fit_aggregates(config, store)
    with run_as_main_process(config.train, run_directory.path, previous_model.path if previous_model else None):
        result = pretrain(config, store, run_directory, previous_model)
        summary |= result.summary | _summarize_text_adaptation(store) | describe_provenance(store)
        with save_model(result.model, result.saved_tasks, config, run_directory.model_directory) as temporary_directory:
            save_references(temporary_directory, fit_event_references(config, store))
        save_aggregates(aggregates, run_directory.model_directory)
        if result.seen_until is not None:
            np.save(run_directory.seen_until_path, result.seen_until)
        write_model_card(run_directory.model_directory, config, summary)
        write_json(run_directory.summary_path, summary)  # marks the run as finished
        run_directory.checkpoint_path.unlink(missing_ok=True)


def _prepare_store(
    config: Config, run_directory: RunDirectory, previous_schema: list[FittedSource]
) -> tuple[DiskEventStore, dict[str, Any]]:
    """Build and validate the event store. Also returns its entries of train.json."""
    start_time = time.monotonic()
    validate_samples_table(config)
    with use_device(config.train.device), use_text_adapter(adapt_text_encoder):
        store = prepare_training_store(config, run_directory.store_directory, previous_schema)
    elapsed_seconds = time.monotonic() - start_time
    logger.info("Prepared %s events to train on in %.1f s", f"{store.training_event_counts.sum():,}", elapsed_seconds)
    validate_samples_against_events(config, store)
    store.log_dropped_rows()
    store.warn_unk_rate_increases()
    summary = {
        "prepare_seconds": elapsed_seconds,
        "unk_rate": store.get_unk_rates(held_out=False),
        "held_out_unk_rate": store.get_unk_rates(held_out=True),
    }
    return store, summary


def _summarize_text_adaptation(store: DiskEventStore) -> dict[str, Any]:
    """Return the `adaptation` entry of train.json, or {} if no text encoder was adapted."""
    summaries = {
        f"{source.name}.{field.name}": field.state["adaptation"]
        for source in store.schema
        for field in source.fields
        if "adaptation" in field.state
    }
    return {"adaptation": summaries} if summaries else {}
