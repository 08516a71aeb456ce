"""The label of each sample for each target, and whether a model may be trained on it."""

import time
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.clock import MAX_TIMESTAMP, MICROSECONDS_PER_SECOND, compute_known_times
from autorisk.config import Config, TargetConfig
from autorisk.data.event_labels import compute_event_target, compute_outcome_windows
from autorisk.data.event_store import EventStore
from autorisk.data.label_classes import (
    binarize_labels,
    check_unambiguous_kind,
    infer_classes,
    is_boolean_column,
    list_missing_labels,
    normalize_booleans,
    normalize_labels,
)
from autorisk.data.samples import (
    SampleKeys,
    get_common_timestamp_kind,
    has_column,
    iter_sample_rows,
    open_sample_table,
)
from autorisk.io.parsing.arrays import to_numpy_mask
from autorisk.io.parsing.timestamps import TimestampKind

UNLABELED = -1


class TaskType(StrEnum):
    """The type of prediction that a target calls for."""

    BINARY = "binary"
    MULTICLASS = "multiclass"
    REGRESSION = "regression"


@dataclass
class Labels:
    """One target's labels. Every array has shape [sample_count].

    Attributes:
        name: The target's name.
        classes: The classes of the training samples, or none for regression. Of two, the second is the positive one.
        class_indices: An index into `classes`, or `UNLABELED`. For regression, it is 0 for every labeled sample.
        training_mask: True where the sample is labeled, is not held out, and its label is known when the out-of-time
            period starts.
        immature_count: The labeled samples from before the out-of-time period whose label was not known at its start.
        unknown_class_count: The samples that are `UNLABELED` because their class is not in `classes`.
        values: For regression, the target values, with NaN where unlabeled.
    """

    name: str
    classes: list[str]
    class_indices: np.ndarray
    training_mask: np.ndarray
    immature_count: int
    unknown_class_count: int
    values: np.ndarray | None = None

    @property
    def y(self) -> np.ndarray:
        """What an estimator predicts: the class indices, or the values for regression."""
        return self.class_indices if self.values is None else self.values

    @property
    def output_count(self) -> int:
        """The number of an estimator's outputs: one for each class, or one for regression."""
        return 1 if self.is_regression else len(self.classes)

    @property
    def is_binary(self) -> bool:
        """Whether the target has exactly two classes."""
        return len(self.classes) == 2

    @property
    def is_regression(self) -> bool:
        """Whether the target is numeric."""
        return self.values is not None

    @property
    def task_type(self) -> TaskType:
        """The type of prediction."""
        if self.is_regression:
            return TaskType.REGRESSION
        return TaskType.BINARY if self.is_binary else TaskType.MULTICLASS

    @property
    def labeled_mask(self) -> np.ndarray:
        """True for the samples that have a label."""
        return self.class_indices != UNLABELED


def read_targets(config: Config, store: EventStore, samples: SampleKeys, oot_start: int | None) -> dict[str, Labels]:
    """Return the labels of every target by name, whether it is a column or is computed from the events.

    Args:
        config: A config with `samples`.
        store: The events, for targets that have a `source`.
        samples: The keys of the config's samples.
        oot_start: The start of the out-of-time period in microseconds, or None without one.
    """
    assert config.samples
    labels = {}
    for target in config.samples.targets:
        if target.source:
            labels[target.name] = _compute_event_labels(config, store, samples, target, oot_start)
        else:
            labels[target.name] = read_labels(config, target, samples, oot_start)
    return labels


def read_labels(config: Config, target: TargetConfig, samples: SampleKeys, oot_start: int | None) -> Labels:
    """Return the labels of a target that is a column of the sample table, with the classes of the training rows."""
    values, known_times = _read_target_column(config, target, samples)
    labeled_mask = to_numpy_mask(values.is_valid())
    training_mask, immature_count = _find_training_samples(labeled_mask, known_times, samples, oot_start)
    if target.kind == "number":
        numbers = values.to_numpy(zero_copy_only=False)
        return _create_regression_labels(target.name, numbers, training_mask, immature_count)

    check_unambiguous_kind(values, target)
    if target.positive:
        values, classes = binarize_labels(values, target)
    else:
        if is_boolean_column(values.filter(training_mask)):
            values = normalize_booleans(values)
        classes = infer_classes(values.filter(training_mask), target)
    return _create_class_labels(target.name, values, classes, training_mask, immature_count)


def read_outcomes(
    config: Config, store: EventStore, samples: SampleKeys, target_name: str, classes: list[str]
) -> Labels | None:
    """Return the labels of new data that are known by the current time, to evaluate a fitted scorer on.

    Args:
        config: The config of the new data.
        store: The events, for a target that has a `source`.
        samples: The keys of the config's samples.
        target_name: The scorer's target.
        classes: The scorer's classes, or none for regression.

    Returns:
        Labels with an all-False `training_mask`, or None if the config or the sample table lacks the target.
    """
    if not config.samples:
        return None
    target = next((target for target in config.samples.targets if target.name == target_name), None)
    if not target or (target.horizon and samples.as_of is None):
        return None
    training_mask = np.zeros(len(samples), bool)
    if target.source:
        labels = _compute_event_labels(config, store, samples, target, None)
        labels.training_mask = training_mask
        return labels

    with open_sample_table(config.samples, [target.column]) as table:
        if not has_column(table, target.column):
            return None
        if target.known_at and not has_column(table, target.known_at):
            target = target.model_copy(update={"known_at": None})
    values, known_times = _read_target_column(config, target, samples)
    if known_times is not None and samples.timestamp_kind != TimestampKind.COUNTER:
        values = pc.if_else(known_times < time.time() * MICROSECONDS_PER_SECOND, values, None)
    if not classes:
        return _create_regression_labels(target_name, values.to_numpy(zero_copy_only=False), training_mask, 0)
    if target.positive:
        values, _ = binarize_labels(values, target)
    if classes == ["0", "1"]:
        values = normalize_booleans(values)
    return _create_class_labels(target_name, values, classes, training_mask, 0)


def _compute_event_labels(
    config: Config, store: EventStore, samples: SampleKeys, target: TargetConfig, oot_start: int | None
) -> Labels:
    values = compute_event_target(config, store, samples, target)
    known_times = _compute_maturity_times(config, samples, target)
    training_mask, immature_count = _find_training_samples(~np.isnan(values), known_times, samples, oot_start)
    if not target.has_threshold:
        return _create_regression_labels(target.name, values, training_mask, immature_count)
    class_indices = np.nan_to_num(values, nan=UNLABELED).astype(np.int64)
    return Labels(target.name, ["0", "1"], class_indices, training_mask, immature_count, 0)


def _compute_maturity_times(config: Config, samples: SampleKeys, target: TargetConfig) -> np.ndarray:
    """Return the last timestamp of each sample's outcome window, after which its label is known."""
    _, window_ends = compute_outcome_windows(config, samples, target)
    return window_ends - 1


def _create_regression_labels(name: str, values: np.ndarray, training_mask: np.ndarray, immature_count: int) -> Labels:
    class_indices = np.where(np.isnan(values), UNLABELED, 0)
    return Labels(name, [], class_indices, training_mask, immature_count, 0, values)


def _create_class_labels(
    name: str, class_names: pa.Array, classes: list[str], training_mask: np.ndarray, immature_count: int
) -> Labels:
    indices = pc.index_in(class_names, pa.array(classes, pa.string()))
    unknown_class_count = indices.null_count - class_names.null_count
    class_indices = indices.fill_null(UNLABELED).to_numpy().astype(np.int64)
    return Labels(name, classes, class_indices, training_mask, immature_count, unknown_class_count)


def _find_training_samples(
    labeled_mask: np.ndarray, known_times: np.ndarray | None, samples: SampleKeys, oot_start: int | None
) -> tuple[np.ndarray, int]:
    """Return `Labels.training_mask` and `Labels.immature_count`."""
    candidate_mask = labeled_mask & ~samples.get_held_out_mask(oot_start)
    if known_times is None or oot_start is None:
        return candidate_mask, 0
    is_mature = known_times < oot_start
    return candidate_mask & is_mature, int((candidate_mask & ~is_mature).sum())


def _read_target_column(
    config: Config, target: TargetConfig, samples: SampleKeys
) -> tuple[pa.Array, np.ndarray | None]:
    """Read a target's column.

    Returns:
        The normalized labels, or numbers if `target.kind` is "number", with null where unlabeled. And the timestamp
        after which each label is known, or None if the target has neither `horizon` nor `known_at`.
    """
    samples_config = config.samples
    assert samples_config
    column_names = [target.column, target.known_at] if target.known_at else [target.column]
    missing_labels = list_missing_labels(target)
    value_chunks = []
    known_at_chunks = []
    with open_sample_table(samples_config, column_names) as table:
        known_at_parser = table.create_timestamp_parser(str(target.known_at), "latest")
        number_parser = table.create_amount_parser(target.column)
        for batch in iter_sample_rows(table, samples_config, column_names):
            with batch.open_column(target.column) as raw_values:
                labels = normalize_labels(raw_values)
                is_missing = pc.is_in(labels, missing_labels)
                if target.kind == "number":
                    present_values = pc.if_else(is_missing, None, raw_values)
                    value_chunks.append(number_parser.parse(present_values, batch.reader.point_is_decimal))
                else:
                    value_chunks.append(pc.if_else(is_missing, None, labels))
            if target.known_at:
                with batch.open_column(target.known_at) as raw_values:
                    known_at_chunks.append(known_at_parser.parse(pc.if_else(is_missing, None, raw_values)))

    values = pa.concat_arrays(value_chunks)
    timezone = samples_config.timezone
    if target.horizon and samples.as_of is not None:
        return values, _compute_maturity_times(config, samples, target)
    if not target.known_at:
        return values, None
    get_common_timestamp_kind(  # raises if they differ
        {"samples.as_of": samples.timestamp_kind, f"samples.{target.known_at}": known_at_parser.timestamp_kind}
    )
    known_at = pa.Table.from_batches(known_at_chunks)
    timestamps = known_at["instant"]
    known_times = compute_known_times(timestamps.fill_null(0).to_numpy(), known_at["precision"].to_numpy(), timezone)
    return values, np.where(timestamps.is_null().to_numpy(), MAX_TIMESTAMP, known_times)
