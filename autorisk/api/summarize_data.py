"""Compute the `DataSummary` of a config."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.api.data_summary import (
    DataSummary,
    FieldSummary,
    InputSummary,
    SamplesSummary,
    SourceSummary,
    TargetSummary,
)
from autorisk.api.inspect_data import EncodedColumn, drop_pretrained_encoders, iter_encoded_columns
from autorisk.api.validate_data import count_same_day_exclusions, validate_samples_table
from autorisk.clock import format_timestamp
from autorisk.config import Config
from autorisk.data.build import fit_and_encode
from autorisk.data.cutoffs import load_samples
from autorisk.data.dataset import Dataset
from autorisk.data.event_store import DiskEventStore
from autorisk.data.external_sort import SortedEvents
from autorisk.data.labels import Labels, read_targets
from autorisk.data.point_in_time import count_visible_events
from autorisk.data.splits import get_oot_start
from autorisk.data.training_tables import read_training_tables
from autorisk.evaluation.leakage import UnivariateScore, compute_univariate_scores
from autorisk.features.user_features import fit_user_features, is_numeric, read_user_features


def summarize_data(config: Config, temporary_directory: Path) -> DataSummary:
    """Build an event store in `temporary_directory`, and summarise the sources and the samples."""
    validate_samples_table(config)
    events, samples = read_training_tables(config, temporary_directory)
    store = fit_and_encode(drop_pretrained_encoders(config), events, samples, temporary_directory, {})
    dataset = Dataset(config, store, load_samples(config, store)) if samples else None
    table_users = [(name, source.user_ids) for name, source in events.sources.items()]
    if dataset:
        table_users.append(("samples", pc.unique(dataset.samples.user_ids)))
    sources = [
        _summarize_source(store, index, sorted_events, _compute_user_overlap(table_users, index))
        for index, sorted_events in enumerate(events.sources.values())
    ]
    if not dataset:
        return DataSummary(sources, None)
    return DataSummary(sources, _summarize_samples(dataset, _compute_user_overlap(table_users, len(sources))))


def _compute_user_overlap(table_users: list[tuple[str, pa.Array]], table_index: int) -> dict[str, float]:
    """Return the fraction of one table's users that occur in each other table."""
    _, user_ids = table_users[table_index]
    return {
        name: pc.is_in(user_ids, other_user_ids).true_count / max(1, len(user_ids))
        for index, (name, other_user_ids) in enumerate(table_users)
        if index != table_index
    }


def _summarize_source(
    store: DiskEventStore, source_index: int, events: SortedEvents, user_overlap: dict[str, float]
) -> SourceSummary:
    source = store.sources[source_index]
    has_time = source.read_options.has_time
    placeholder_count = int(source.empty.sum()) if source.read_options.snapshot else 0  # rows of empty snapshots
    event_count = len(events.table) - placeholder_count
    phrases_by_field = {
        name: extractor.phrases_by_field.get(name, [])
        for extractor in source.fitted.amount_extractors
        for name in extractor.field_names
    }
    medians = {name: pc.quantile(source.values[name])[0].as_py() for name in phrases_by_field}
    fields = [
        FieldSummary(
            name=field.name,
            kind=field.kind,
            missing_rate=(source.values[field.name].null_count - placeholder_count) / event_count,
            rare_rate=field.unk_rate,
            identifies_users=field.is_identifying,
            amount_phrases=phrases_by_field.get(field.name),
            median=medians.get(field.name),
        )
        for field in source.fitted.declared_fields
    ]
    return SourceSummary(
        name=source.fitted.name,
        row_count=events.read_row_count,
        event_count=event_count,
        training_event_count=int(store.training_event_counts[:, source_index].sum()),
        unmatched_row_count=events.unmatched_row_count,
        skipped_row_count=events.skipped_row_count,
        user_count=len(events.user_ids),
        first_time=format_timestamp(source.time.min()) if has_time else None,
        last_time=format_timestamp(source.time.max()) if has_time else None,
        median_history_length=float(np.median(events.event_counts)),
        max_history_length=int(events.event_counts.max()),
        user_overlap=user_overlap,
        fields=fields,
    )


def _summarize_samples(dataset: Dataset, user_overlap: dict[str, float]) -> SamplesSummary:
    config = dataset.config
    store = dataset.store
    samples = dataset.samples
    assert config.samples
    oot_start = get_oot_start(config, store.timestamp_kinds, samples)
    held_out_mask = samples.get_held_out_mask(oot_start)
    specs = fit_user_features(config, ~held_out_mask)
    matrices, _ = read_user_features(config.samples, specs, {})
    targets = []
    for labels in read_targets(config, store, samples, oot_start).values():
        univariate_scores = compute_univariate_scores(dataset, specs, matrices, labels, labels.training_mask)
        targets.append(_summarize_target(labels, held_out_mask, univariate_scores))
    max_events = len(store.sources)  # one event of each source suffices to tell whether a history is empty
    event_counts = count_visible_events(store, dataset.user_indices, samples.cutoff_times, max_events)
    return SamplesSummary(
        row_count=len(samples),
        user_count=len(pc.unique(samples.user_ids)),
        held_out_count=int(held_out_mask.sum()),
        empty_history_count=int((event_counts == 0).sum()),
        user_overlap=user_overlap,
        targets=targets,
        inputs=[
            _summarize_input(column, column.name == config.samples.baseline, held_out_mask)
            for column in iter_encoded_columns(config.samples, specs, matrices)
        ],
        same_day_counts=count_same_day_exclusions(dataset),
    )


def _summarize_target(
    labels: Labels, held_out_mask: np.ndarray, univariate_scores: list[UnivariateScore]
) -> TargetSummary:
    y = labels.y[labels.training_mask]
    training_counts = {name: int((y == index).sum()) for index, name in enumerate(labels.classes)}
    mean = None
    if labels.values is not None and len(y):
        training_counts = {"numbers": len(y)}
        mean = float(y.mean())
    return TargetSummary(
        name=labels.name,
        training_counts=training_counts,
        held_out_count=int(labels.labeled_mask[held_out_mask].sum()),
        immature_count=labels.immature_count,
        mean=mean,
        univariate_scores=univariate_scores,
    )


def _summarize_input(column: EncodedColumn, is_baseline: bool, held_out_mask: np.ndarray) -> InputSummary:
    block = column.block
    special_code_rates = {}
    rare_rate = None
    if is_numeric(column.spec):  # the number, followed by an indicator for each special code
        is_code = block[:, 1:] > 0
        is_missing = np.isnan(block[:, 0]) & ~is_code.any(axis=1)
        special_code_rates = {column.raw_text[int(mask.argmax())].as_py(): float(mask.mean()) for mask in is_code.T}
    else:  # one-hot, with the missing indicator in the last column
        is_missing = block[:, -1] > 0
        rare_rate = float(np.mean(~block.any(axis=1)))
    return InputSummary(
        name=column.name,
        is_baseline=is_baseline,
        kind="number" if is_numeric(column.spec) else "category",
        missing_rate=float(is_missing.mean()),
        held_out_missing_rate=float(is_missing[held_out_mask].mean()) if held_out_mask.any() else None,
        special_code_rates=special_code_rates,
        rare_rate=rare_rate,
    )
