"""`autorisk train --pretrained`: a new run that takes another run's vocabulary and network unchanged."""

import os
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from autorisk.api.validate_data import validate_samples_against_events, validate_samples_table
from autorisk.artifacts.lineage import describe_lineage, validate_has_store, validate_no_leakage
from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.artifacts.model_directory import copy_model
from autorisk.artifacts.run_directory import RunDirectory
from autorisk.artifacts.stored_lookups import load_stored_join, save_public_lookups
from autorisk.config import Config
from autorisk.data.build import build_inference_store, compute_sources_fingerprint, compute_split_fingerprint
from autorisk.data.cutoffs import load_samples
from autorisk.data.dataset import build_dataset, check_sample_users, restrict_to_model_sources
from autorisk.data.event_store import TRAINING_CUTOFFS_FILE, DiskEventStore
from autorisk.data.schema_io import copy_field_files
from autorisk.data.store_metadata import STORE_FORMAT_VERSION, StoreMetadata
from autorisk.downstream.feature_extractor import fit_aggregates, save_aggregates
from autorisk.errors import InputError
from autorisk.reporting.model_card import write_model_card
from autorisk.utils.atomic_io import atomic_write
from autorisk.utils.serialization import write_json
from autorisk.utils.temporary_directory import create_temporary_directory

_OPTION = "--pretrained"


def inherit_network_settings(config: Config, base: ModelArtifacts) -> Config:
    """Return `config` with the `model` and `tasks` sections of `base`.

    Raises:
        InputError: If `base` is not a run, or if `config` asks for another network, other sources or other fields.
    """
    validate_has_store(base, _OPTION)
    base_config = base.run_directory.read_config()
    base_values = base_config.model.model_dump()
    for key, value in config.model.model_dump(exclude_defaults=True).items():
        if value != base_values.get(key):
            raise InputError(f"model.{key}: is {value}, but {_OPTION} takes the network unchanged; remove the key")
    for name, source in config.sources.items():
        base_fields = base_config.sources[name].fields if name in base_config.sources else {}
        if unknown_names := source.fields.keys() - base_fields.keys():
            raise InputError(
                f"sources.{name}.fields.{min(unknown_names)}: the run of {_OPTION} has no such field; "
                "remove it, or pretrain with it"
            )
    if missing_names := base_config.sources.keys() - config.sources.keys():
        raise InputError(f"sources: the run of {_OPTION} needs {min(missing_names)!r}; add it")
    config = restrict_to_model_sources(config, base.schema)
    return config.model_copy(update={"model": base_config.model, "tasks": base_config.tasks})


def reuse_model(config: Config, run_directory: RunDirectory, base: ModelArtifacts) -> None:
    """Complete a run with the model of `base`, which must not have seen what `config` holds out."""
    start_time = time.monotonic()
    validate_samples_table(config)
    _validate_same_lookups(config, base)
    with atomic_write(run_directory.store_directory) as temporary_directory:
        _write_store(config, base, temporary_directory)
    store = DiskEventStore(run_directory.store_directory)
    check_sample_users(build_dataset(config, store, load_samples(config, store) if config.samples else None, None))
    validate_no_leakage(base, config, store, _OPTION)
    validate_samples_against_events(config, store)
    aggregates = fit_aggregates(config, store)

    copy_model(base.model_directory, config, run_directory.model_directory)
    save_aggregates(aggregates, run_directory.model_directory)
    np.save(run_directory.seen_until_path, base.get_seen_until(store.user_ids))
    summary: dict[str, Any] = base.summary | describe_lineage(base)
    summary["pretrained"] = {"fingerprint": base.fingerprint}
    summary["prepare_seconds"] = time.monotonic() - start_time
    write_model_card(run_directory.model_directory, config, summary)
    write_json(run_directory.summary_path, summary)  # marks the run as finished


def _validate_same_lookups(config: Config, base: ModelArtifacts) -> None:
    """Raise `InputError` if the model stores a lookup table that differs from the one in `config`."""
    with create_temporary_directory() as directory:
        save_public_lookups(config, directory)
        for source_index, name in enumerate(config.sources):
            stored_join = load_stored_join(base.model_directory, source_index)
            join = load_stored_join(directory, source_index)
            if stored_join and not (join and pq.read_table(join.path).equals(pq.read_table(stored_join.path))):
                raise InputError(
                    f"sources.{name}.join: differs from the lookup table that the model of {_OPTION} stores; "
                    "use that table, or pretrain again"
                )


def _write_store(config: Config, base: ModelArtifacts, directory: Path) -> None:
    """Link the store of `base` if it has the same events, and otherwise encode the events with its schema."""
    base_store = base.run_directory.store_directory
    base_metadata = StoreMetadata.load(base_store)
    sources_fingerprint = compute_sources_fingerprint(config)
    is_current = base_metadata.format_version == STORE_FORMAT_VERSION
    if is_current and base_metadata.fingerprint["sources"] == sources_fingerprint:
        shutil.copytree(base_store, directory, copy_function=_link_or_copy)
    else:
        directory.mkdir()
        copy_field_files(base.schema, directory)
        store = build_inference_store(config, base.schema, directory, base_store)
        store.log_dropped_rows()
        store.warn_unk_rate_increases()

    # The key `pretrained` prevents a run that fits its own vocabulary from reusing this store.
    fingerprint = {
        "sources": sources_fingerprint,
        "split": compute_split_fingerprint(config),
        "pretrained": base.fingerprint,
    }
    StoreMetadata.load(directory)._replace(fingerprint=fingerprint).save(directory)
    seen_until = base.get_seen_until(DiskEventStore(directory).user_ids)
    cutoffs_path = directory / TRAINING_CUTOFFS_FILE
    cutoffs_path.unlink(missing_ok=True)  # writing through a hard link would modify the base
    np.save(cutoffs_path, np.repeat(seen_until[:, None], len(base.schema), axis=1))


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, destination)
