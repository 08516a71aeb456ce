"""Opening of the data that a trained model is applied to: the run's own, other files, or tables in memory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from autorisk.artifacts.model_directory import load_table_config
from autorisk.artifacts.run_directory import RunDirectory
from autorisk.config import Config, load_config
from autorisk.data.build import build_inference_store, compute_sources_fingerprint
from autorisk.data.dataset import (
    REDACTED,
    DataSelection,
    Dataset,
    build_dataset,
    check_cutoffs_present,
    check_sample_users,
    check_sources_support_cutoffs,
    restrict_to_model_sources,
)
from autorisk.data.event_store import USERS_FILE, DiskEventStore, EventStore
from autorisk.data.samples import SampleKeys, read_samples
from autorisk.data.schema import FittedSource
from autorisk.data.schema_io import has_same_schema
from autorisk.data.small_store import build_small_store, has_small_sources, warn_small_store_unk_rates
from autorisk.data.store_metadata import StoreMetadata
from autorisk.data.users import find_user_indices
from autorisk.errors import InputError, suggest_name
from autorisk.io.readers.opening import replace_table_path
from autorisk.utils.array_io import memory_map_table
from autorisk.utils.temporary_directory import create_temporary_directory


@contextmanager
def open_dataset(
    run_directory: RunDirectory, model_directory: Path, schema: list[FittedSource], selection: DataSelection
) -> Iterator[Dataset]:
    """Read and encode the selected data with a model's schema.

    The run's store is reused if its source files are unchanged, and small tables in memory are encoded there. Otherwise
    a temporary store exists during the block.

    Args:
        run_directory: The run. For a standalone model directory, none of its paths exist.
        model_directory: The model that `schema` was loaded from.
        schema: The model's schema.
        selection: What replaces the run's own data.
    """
    config = resolve_config(run_directory, model_directory, schema, selection)
    samples = _read_selected_samples(config, selection)
    if samples is not None:
        check_sources_complete(run_directory, selection, samples)

    with _open_store(run_directory, model_directory, schema, config) as (config, store):
        if samples is None:
            check_sources_complete(run_directory, selection, SampleKeys(store.user_ids))

        dataset = build_dataset(config, store, samples, selection.as_of)
        if not len(dataset.samples) and len(store.user_ids):
            raise InputError(f"samples.every: no user is active at {selection.as_of or 'any cut-off'}; check the dates")
        if not len(dataset.samples):
            raise InputError("sources: hold no events, so there is no user to embed; check their paths")
        check_sample_users(dataset)
        if isinstance(store, DiskEventStore):
            store.warn_unk_rate_increases()
        else:
            warn_small_store_unk_rates(store)
        yield dataset


@contextmanager
def _open_store(
    run_directory: RunDirectory, model_directory: Path, schema: list[FittedSource], config: Config
) -> Iterator[tuple[Config, EventStore]]:
    """Yield the store of the sources of `config`, after the config that it was read with."""
    if has_small_sources(config):
        config = restrict_to_model_sources(config, schema)
        yield config, build_small_store(config, schema)
        return
    run_store = run_directory.store_directory
    is_compatible = run_store.exists() and has_same_schema(run_store, model_directory)
    if is_compatible and StoreMetadata.load(run_store).fingerprint["sources"] == compute_sources_fingerprint(config):
        yield config, DiskEventStore(run_store)
        return
    config = restrict_to_model_sources(config, schema)
    with create_temporary_directory() as temporary_directory:
        store = build_inference_store(config, schema, temporary_directory, run_store if is_compatible else None)
        store.log_dropped_rows()
        yield config, store


def resolve_config(
    run_directory: RunDirectory, model_directory: Path, schema: list[FittedSource], selection: DataSelection
) -> Config:
    """Return the run's config or `selection.config`, with the selected tables substituted. See `open_dataset`."""
    if selection.config is not None:
        base_config = load_config(selection.config)
    elif run_directory.config_path.exists():
        base_config = run_directory.read_config()
    else:
        base_config = _load_standalone_config(model_directory, selection)
    content = base_config.model_dump()
    sources = content["sources"]
    for name, table in (selection.sources or {}).items():
        if name not in sources:
            raise InputError(f"sources: the model has no source {name!r}; {suggest_name(name, sources)}")
        sources[name] = replace_table_path(sources[name], table)

    if selection.samples is not None:
        samples = content["samples"] or {"user": next(iter(sources.values()))["user"]}
        # The run's filters selected its training rows, and would silently drop new applicants.
        samples = replace_table_path(samples | {"where": {}, "skip": {}}, selection.samples)
        content["samples"] = samples | {"every": None, "active_within": None}
    elif selection.sources and selection.config is None:
        content["split"] = None
        if not (content["samples"] and content["samples"]["every"]):  # a sample table describes the run's own events
            content["samples"] = None

    config = load_config(content)
    for fitted in schema:
        if fitted.name not in config.sources:
            raise InputError(f"sources: the model needs {fitted.name!r}; add it")
    if selection.as_of is not None:
        check_sources_support_cutoffs({fitted.name: config.sources[fitted.name] for fitted in schema})
    elif not selection.is_default:
        check_cutoffs_present(load_table_config(model_directory), config)
    return config


def check_sources_complete(run_directory: RunDirectory, selection: DataSelection, samples: SampleKeys | None) -> None:
    """Raise `InputError` if new samples come with only some sources, since the rest would be the training files.

    If `samples` is None, they are assumed to be new.
    """
    if not selection.sources or selection.config is not None or not run_directory.config_path.exists():
        return
    omitted_sources = [name for name in run_directory.read_config().sources if name not in selection.sources]
    if omitted_sources and (samples is None or _has_new_samples(run_directory, samples)):
        name = omitted_sources[0]
        raise InputError(
            f"sources.{name}: was not given, and the samples are new, so the training file does not cover them; "
            f"add --source {name}=PATH"
        )


def _load_standalone_config(model_directory: Path, selection: DataSelection) -> Config:
    """Return the table settings of a model directory without its run. `selection` must supply every source."""
    config = load_table_config(model_directory)
    for name, source in config.sources.items():
        if name not in (selection.sources or {}):
            raise InputError(
                f"sources.{name}: was not given, and a model directory holds no data; "
                f"add --source {name}=PATH, or pass --config"
            )
        if [REDACTED] in [*source.where.values(), *source.skip.values()]:
            raise InputError(
                f"sources.{name}: filters on values that may be personal data, which a model directory omits; "
                "pass --config, or the run directory"
            )
    return config


def _read_selected_samples(config: Config, selection: DataSelection) -> SampleKeys | None:
    """Read the sample table, or return None if the samples are derived from the events."""
    if not config.samples or config.samples.every:
        return None
    samples_config = config.samples if selection.as_of is None else config.samples.model_copy(update={"as_of": None})
    split_column = config.split.column if config.split and selection.is_default else None
    return read_samples(samples_config, split_column)


def _has_new_samples(run_directory: RunDirectory, samples: SampleKeys) -> bool:
    """Return whether any sample has a user who is not in the run, or a cutoff after all of the run's cutoffs."""
    if not run_directory.store_directory.exists():
        return True
    run_user_ids = memory_map_table(run_directory.store_directory / USERS_FILE)["user"].chunks
    run_samples = None
    samples_config = run_directory.read_config().samples
    if samples_config and not samples_config.every:
        with suppress(InputError):  # the training files may have been deleted
            run_samples = read_samples(samples_config)
            run_user_ids.append(run_samples.user_ids)
    if samples.as_of is not None and (run_samples is None or samples.as_of.max() > run_samples.cutoff_times.max()):
        return True
    return bool((find_user_indices(samples.user_ids, pa.concat_arrays(run_user_ids)) < 0).any())
