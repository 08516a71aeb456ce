"""Parse a config's data without training, and list it as records for `check --events` and `check --samples`."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from autorisk.api.validate_data import read_samples_and_split
from autorisk.clock import format_timestamp
from autorisk.config import Config, SamplesConfig
from autorisk.data.build import fit_and_encode
from autorisk.data.cutoffs import load_samples
from autorisk.data.external_sort import iter_batches_with_users
from autorisk.data.labels import Labels, read_labels, read_targets
from autorisk.data.splits import get_oot_start
from autorisk.data.training_tables import read_training_tables
from autorisk.errors import InputError
from autorisk.features.user_features import (
    ColumnSpec,
    UserFeatureSpecs,
    decode_column,
    fit_user_features,
    get_column_slices,
    read_raw_text,
    read_user_features,
)
from autorisk.fields.text.field import PRETRAINED_SETTINGS


class EncodedColumn(NamedTuple):
    """One user feature, or the baseline.

    Attributes:
        name: The column's name in the samples table.
        block: Its slice of the encoded matrix, shape [sample_count, width].
        spec: Its encoding.
        raw_text: Its values before parsing.
    """

    name: str
    block: np.ndarray
    spec: ColumnSpec
    raw_text: pa.ChunkedArray


def iter_event_records(config: Config, temporary_directory: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of `autorisk.read_events`."""
    events, _ = read_training_tables(config, temporary_directory)
    for name, source in config.sources.items():
        for batch, user_indices in iter_batches_with_users(events.sources[name].table, events.compute_offsets(name)):
            for row, user_id in zip(batch.to_pylist(), events.user_ids.take(user_indices).to_pylist(), strict=True):
                if row.get("empty"):  # the placeholder row of an empty snapshot
                    continue
                record = {"source": name, "user": user_id, "time": format_timestamp(row.get("time"))}
                if source.known_at:
                    record["known_at"] = format_timestamp(row["known_at"])
                fields = {field: _to_json_value(row[f"f{index}"]) for index, field in enumerate(source.fields)}
                yield record | {"fields": fields}


def iter_sample_records(config: Config, temporary_directory: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of `autorisk.read_samples`. Events are read only if samples or labels derive from them."""
    samples_config = config.samples
    if not samples_config:
        raise InputError("samples: the config has none to print; add `samples`")
    if samples_config.every or any(target.source for target in samples_config.targets):
        events, sample_table = read_training_tables(config, temporary_directory)
        store = fit_and_encode(drop_pretrained_encoders(config), events, sample_table, temporary_directory, {})
        samples = load_samples(config, store)
        oot_start = get_oot_start(config, store.timestamp_kinds, samples)
        target_labels = list(read_targets(config, store, samples, oot_start).values())
    else:
        samples, oot_start = read_samples_and_split(config, samples_config)
        target_labels = [read_labels(config, target, samples, oot_start) for target in samples_config.targets]

    specs = fit_user_features(config, ~samples.get_held_out_mask(oot_start))
    matrices, _ = read_user_features(samples_config, specs, {})
    features = {
        column.name: decode_column(column.block, column.spec, column.raw_text)
        for column in iter_encoded_columns(samples_config, specs, matrices)
    }
    targets = {labels.name: _decode_labels(labels) for labels in target_labels}
    keys = {name: column.to_pylist() for name, column in samples.get_key_columns().items() if name != "as_of"}
    if samples.groups:
        keys["group"] = samples.groups.to_pylist()
    has_label = np.zeros(len(samples), bool)
    for labels in target_labels:
        has_label |= labels.labeled_mask
    weights = samples.get_weights(has_label)
    for index in range(len(samples)):
        yield {name: values[index] for name, values in keys.items()} | {
            "as_of": None if samples.as_of is None else format_timestamp(samples.as_of[index]),
            "targets": {name: values[index] for name, values in targets.items()},
            "features": {name: values[index] for name, values in features.items()},
            "weight": float(weights[index]),
        }


def iter_encoded_columns(
    samples_config: SamplesConfig, specs: UserFeatureSpecs, matrices: dict[str, np.ndarray]
) -> Iterator[EncodedColumn]:
    """Split the encoded `matrices`, which are keyed by role, into their columns."""
    for role, role_specs in specs.items():
        raw_columns = read_raw_text(samples_config, list(role_specs))
        for (name, column_slice), raw_text in zip(get_column_slices(role_specs).items(), raw_columns, strict=True):
            yield EncodedColumn(name, matrices[role][:, column_slice], role_specs[name], raw_text)


def drop_pretrained_encoders(config: Config) -> Config:
    """Return a copy of `config` without pretrained text encoders, which are slow and which `check` does not need."""
    content = config.model_dump()
    for source_name, source in config.sources.items():
        for field_name, spec in source.fields.items():
            if spec.pretrained:
                field_settings = content["sources"][source_name]["fields"][field_name]
                for key in ("pretrained", *PRETRAINED_SETTINGS):
                    field_settings.pop(key, None)
    return Config.parse(content)


def _decode_labels(labels: Labels) -> list[Any]:
    """Return class names for a multiclass target, and numbers otherwise. An unlabelled row is None."""
    if labels.classes and not labels.is_binary:
        return np.array([*labels.classes, None], object)[labels.class_indices].tolist()
    return pa.array(labels.y, mask=~labels.labeled_mask).to_pylist()


def _to_json_value(value: Any) -> Any:
    return value.replace(tzinfo=None).isoformat() + "Z" if isinstance(value, datetime) else value
