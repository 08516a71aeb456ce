"""Building of event stores from a config's tables. A training store with a matching fingerprint is reused."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from autorisk.config import Config, FileConfig, TableConfig
from autorisk.data.event_store import TRAINING_CUTOFFS_FILE, TRAINING_EVENT_COUNTS_FILE, DiskEventStore
from autorisk.data.external_sort import EventTables, SortedEvents, sort_sources
from autorisk.data.samples import SampleKeys
from autorisk.data.schema import FittedSource, SourceReadOptions, create_fields
from autorisk.data.schema_fitting import TrainingRows, fit_source
from autorisk.data.splits import compute_training_cutoffs
from autorisk.data.store_metadata import STORE_FORMAT_VERSION, StoreFingerprint, StoreMetadata
from autorisk.data.store_writer import write_store
from autorisk.data.training_tables import read_training_tables
from autorisk.errors import InputError
from autorisk.io.readers.databases import fetch_table
from autorisk.io.readers.discovery import DATABASE_FORMATS, detect_format, extract_path_columns, list_partitions
from autorisk.utils.atomic_io import atomic_write
from autorisk.utils.hashing import hash_file, hash_json

_PARSING_RULES_VERSION = 2  # increment it when the same input would give different events or codes
# These keys are hashed only when set. Add each new optional key here, so that it invalidates no existing store.
_OPTIONAL_KEYS = {"table", "query", "header", "file_pattern", "skip", "newest_first", "plus", "minus", "negative_if"}
_OPTIONAL_KEYS |= {"extract"}
_OPTIONAL_FLAGS = {"include_as_of", "public"}  # hashed only when true


def compute_sources_fingerprint(config: Config) -> str | None:
    """Hash the settings and the content of the sources, or return None if any is a table in memory.

    File sizes and modification times are not used, because they can stay the same while a file changes.
    """
    files = [file for source in config.sources.values() for file in (source, source.join) if file]
    if not all(isinstance(file.path, str) for file in files):
        return None
    descriptions = {name: _describe_table(source) for name, source in config.sources.items()}
    return hash_json([_PARSING_RULES_VERSION, descriptions])


def compute_split_fingerprint(config: Config) -> str:
    """Hash the samples and the split, which determine the events that the fields are fitted on."""
    return hash_json([config.samples and _describe_table(config.samples), config.split and config.split.model_dump()])


def prepare_training_store(
    config: Config, directory: Path, previous_schema: Sequence[FittedSource] = ()
) -> DiskEventStore:
    """Return the training store of `config` in `directory`, building it only if necessary.

    A store with the same fingerprint is reused: the one in `directory`, or else that of a sibling run, by hard links.
    For a warm start, `previous_schema` is that of the earlier model, whose amounts in text the store also has.
    """
    fingerprint = _compute_store_fingerprint(config)
    if any(field.kind == "text" for source in previous_schema for field in source.fields):
        extractors = [[extractor.to_state() for extractor in source.amount_extractors] for source in previous_schema]
        fingerprint["text_amounts"] = hash_json(extractors)
    if _is_reusable(directory, fingerprint):
        return DiskEventStore(directory)
    for sibling_run in directory.absolute().parent.parent.iterdir():
        sibling_store = sibling_run / directory.name
        if _is_reusable(sibling_store, fingerprint):
            # Not every file system supports hard links.
            with suppress(OSError), atomic_write(directory) as temporary_directory:
                shutil.copytree(sibling_store, temporary_directory, copy_function=os.link)
    if not _is_reusable(directory, fingerprint):
        with atomic_write(directory) as temporary_directory:
            events, samples = read_training_tables(config, temporary_directory)
            fit_and_encode(config, events, samples, temporary_directory, fingerprint, previous_schema)
            del events  # unmaps the files, which Windows requires to rename their directory
    return DiskEventStore(directory)


def build_inference_store(
    config: Config, schema: list[FittedSource], directory: Path, cache_directory: Path | None = None
) -> DiskEventStore:
    """Encode new data with a trained schema.

    Args:
        config: Names the sources, with the schema's sources and fields in the schema's order.
        schema: The model's schema.
        directory: An empty directory for the store.
        cache_directory: A store with the same schema, whose text vectors are reused.
    """
    write_store(directory, schema, sort_sources(config, directory, schema), cache_directory=cache_directory)
    return DiskEventStore(directory)


def fit_and_encode(
    config: Config,
    events: EventTables[SortedEvents],
    samples: SampleKeys | None,
    directory: Path,
    fingerprint: StoreFingerprint,
    previous_schema: Sequence[FittedSource] = (),
) -> DiskEventStore:
    """Fit the schema on the events that training may see, and write a training store.

    Args:
        config: The training config.
        events: The events that `read_training_tables` sorted into `directory`.
        samples: The samples that it returned.
        directory: The store's directory.
        fingerprint: Recorded in the store's metadata.
        previous_schema: As in `prepare_training_store`.
    """
    timed_cutoffs, untimed_cutoffs = compute_training_cutoffs(config, events, samples)
    schema = []
    cutoffs_by_source = []
    event_counts_by_source = []
    training_masks = {}
    for source_index, (name, source) in enumerate(config.sources.items()):
        source_events = events.sources[name]
        cutoff_times = timed_cutoffs if source.time else untimed_cutoffs
        timestamp_kind = events.timestamp_kinds.get(f"sources.{name}.time")
        read_options = SourceReadOptions.from_source(source, timestamp_kind, source_events.inferred_formats)
        offsets = events.compute_offsets(name)
        rows = TrainingRows(read_options, source_events.table, offsets, cutoff_times, events.user_ids)
        if not rows.event_counts.any():
            raise InputError(
                f"sources.{name}: every event is held out or at or after its cut-off, so none is left to train on; "
                "check `split` and `as_of` against the event times"
            )
        previous = next((fitted for fitted in previous_schema if fitted.name == name), None)
        schema.append(fit_source(name, source, rows, directory, source_index, previous))
        cutoffs_by_source.append(cutoff_times)
        event_counts_by_source.append(rows.event_counts)
        training_masks[name] = rows.masks
    np.save(directory / TRAINING_CUTOFFS_FILE, np.stack(cutoffs_by_source, axis=1))
    np.save(directory / TRAINING_EVENT_COUNTS_FILE, np.stack(event_counts_by_source, axis=1))
    write_store(directory, schema, events, fingerprint=fingerprint, training_masks=training_masks)
    return DiskEventStore(directory)


def _compute_store_fingerprint(config: Config) -> StoreFingerprint:
    fingerprint = {"sources": compute_sources_fingerprint(config), "split": compute_split_fingerprint(config)}
    external_digests = [
        field.outside_digest() for name, source in config.sources.items() for field in create_fields(name, source)
    ]
    if any(external_digests):
        fingerprint["outside"] = hash_json(external_digests)
    return fingerprint


def _is_reusable(directory: Path, fingerprint: StoreFingerprint) -> bool:
    """Return whether `directory` holds a store with this fingerprint in the current format.

    The format matters because a model recognizes its store by identical schema files.
    """
    try:
        metadata = StoreMetadata.load(directory)
    except OSError, ValueError, LookupError, TypeError, AttributeError, InputError:  # absent, corrupt or too new
        return False
    return metadata.format_version == STORE_FORMAT_VERSION and metadata.fingerprint == fingerprint


def _describe_table(table: TableConfig) -> list[Any]:
    """Return JSON values that change with a table's settings or content, but not with its path."""
    settings = _drop_unset_keys(table.model_dump(exclude={"path": True, "join": {"path"}}))
    return [settings, _describe_partitions(table), table.join and _describe_partitions(table.join)]


def _drop_unset_keys(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {
        key: _drop_unset_keys(value)
        for key, value in settings.items()
        if key not in _OPTIONAL_KEYS or value not in (None, [], {})
        if key not in _OPTIONAL_FLAGS or value
    }


def _describe_partitions(file: FileConfig) -> list[Any]:
    descriptions: list[Any] = []
    for partition in list_partitions(file.path) if file.path else ():
        if detect_format(partition.location) in DATABASE_FORMATS:
            descriptions.append([fetch_table(partition.location, file).digest, partition.partition_values])
        else:
            path = partition.path
            path_columns = extract_path_columns(partition.location, file.file_pattern)
            descriptions.append([hash_file(path), path.suffixes, partition.partition_values, path_columns])
    return descriptions
