"""Targets that aggregate a source's events in the window from each sample's cutoff to the end of its horizon."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.config import Config, FieldSpec, TargetConfig
from autorisk.config.columns import normalize_column_name
from autorisk.data.calendar import Calendar
from autorisk.data.event_store import EventStore
from autorisk.data.external_sort import sort_events
from autorisk.data.samples import SampleKeys, get_local_timezone
from autorisk.data.users import find_user_indices
from autorisk.errors import InputError
from autorisk.io.parsing.arrays import to_numpy_mask
from autorisk.io.parsing.casting import normalize_array, to_category
from autorisk.utils.ragged import search_sorted_ranges
from autorisk.utils.temporary_directory import create_temporary_directory

_REDUCERS = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}
_SIGNIFICANT_DIGITS = 14  # float64 has almost 16, and the remainder absorbs rounding errors
_MAX_DECIMALS = 22  # the largest power of 10 that float64 represents exactly


class _TargetEvents(NamedTuple):
    """One source's events, sorted by user and time, with the columns that a target refers to."""

    user_ids: pa.Array
    offsets: np.ndarray
    times: np.ndarray
    is_event: np.ndarray  # False for the placeholder row of an empty snapshot
    columns: dict[str, pa.ChunkedArray]  # by the name that the target uses


def compute_outcome_windows(config: Config, samples: SampleKeys, target: TargetConfig) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the exclusive end of each sample's outcome window, for a target with a `horizon`.

    If the target's source has `include_as_of`, an event at `as_of` is an input. The window then excludes its start and
    includes its end.
    """
    assert samples.as_of is not None and target.horizon
    offset = int(config.sources[target.source].include_as_of) if target.source else 0
    calendar = Calendar(get_local_timezone(config), samples.timestamp_kind)
    return samples.as_of + offset, calendar.shift(samples.as_of, target.horizon) + offset


def compute_event_target(config: Config, store: EventStore, samples: SampleKeys, target: TargetConfig) -> np.ndarray:
    """Compute a target that has a `source`.

    Returns:
        Each sample's aggregate as float64, or 0 or 1 if the target has a threshold. NaN where the source does not
        cover the sample's window, or where the aggregate is undefined.
    """
    calendar = Calendar(get_local_timezone(config), samples.timestamp_kind)
    window_starts, window_ends = compute_outcome_windows(config, samples, target)
    with _open_target_events(config, store, target) as events:
        if not len(events.times):
            return np.full(len(samples), np.nan)
        coverage_start, coverage_end = calendar.compute_coverage(events.times)
        user_indices = find_user_indices(samples.user_ids, events.user_ids)
        user_starts = events.offsets[user_indices] * (user_indices >= 0)
        user_ends = events.offsets[user_indices + 1]
        start_rows = search_sorted_ranges(events.times, user_starts, user_ends, window_starts)
        end_rows = search_sorted_ranges(events.times, user_starts, user_ends, window_ends)
        aggregates = _aggregate_windows(events, target, start_rows, end_rows)
    labels = _apply_thresholds(aggregates, target) if target.has_threshold else aggregates
    is_covered = (window_starts >= coverage_start) & (window_ends <= coverage_end)
    return np.where(is_covered, labels, np.nan)


def _aggregate_windows(
    events: _TargetEvents, target: TargetConfig, start_rows: np.ndarray, end_rows: np.ndarray
) -> np.ndarray:
    """Aggregate the events that match `target.where` in each half-open range of rows."""
    is_match = events.is_event.copy()
    for name, allowed_values in target.where.items():
        is_match &= _match_categories(events.columns[name], allowed_values)
    if target.field:
        is_match &= to_numpy_mask(events.columns[target.field].is_valid().combine_chunks())
    matching_rows = np.flatnonzero(is_match)
    starts = np.searchsorted(matching_rows, start_rows)
    ends = np.searchsorted(matching_rows, end_rows)
    counts = ends - starts
    if target.aggregate == "count":
        return counts.astype(np.float64)

    # `reduceat` also reduces the gaps between the windows. With ascending starts, those add up to one pass.
    order = np.argsort(starts, kind="stable")
    bounds = np.column_stack([starts[order], ends[order]]).ravel()
    values = np.append(events.columns[str(target.field)].to_numpy()[matching_rows], 0.0)  # a bound may equal the length
    aggregates = np.empty(len(starts))
    aggregates[order] = _REDUCERS[str(target.aggregate)].reduceat(values, bounds)[::2]
    magnitudes = np.abs(aggregates)
    if target.aggregate in ("sum", "mean"):
        magnitudes[order] = np.add.reduceat(np.abs(values), bounds)[::2]
    # Rounding recovers the decimal result, such as 0 for 0.1 + 0.2 - 0.3, so that it compares exactly with a threshold.
    integer_digits = np.ceil(np.log10(np.maximum(magnitudes, np.finfo(float).tiny)))
    scales = 10.0 ** np.clip(_SIGNIFICANT_DIGITS - integer_digits, 0, _MAX_DECIMALS)
    divisors = np.maximum(counts, 1) if target.aggregate == "mean" else 1
    aggregates = np.rint(aggregates * scales) / (scales * divisors) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
    empty_window_value = 0.0 if target.aggregate == "sum" else np.nan
    return np.where(counts > 0, aggregates, empty_window_value)


def _match_categories(column: pa.ChunkedArray, allowed_values: list[str]) -> np.ndarray:
    categories = to_category(normalize_array(pa.array(allowed_values, pa.string())))
    masks = [to_numpy_mask(pc.is_in(to_category(normalize_array(chunk)), categories)) for chunk in column.chunks]
    return np.concatenate(masks)


def _apply_thresholds(aggregates: np.ndarray, target: TargetConfig) -> np.ndarray:
    is_in_range = np.ones(len(aggregates), bool)
    if target.at_least is not None:
        is_in_range &= aggregates >= target.at_least
    if target.at_most is not None:
        is_in_range &= aggregates <= target.at_most
    # "min <= 100" and "max >= 100" ask whether any such event exists, so they are false for an empty window.
    is_existential = (target.aggregate == "min" and target.at_least is None) or (
        target.aggregate == "max" and target.at_most is None
    )
    return np.where(np.isnan(aggregates) & (not is_existential), np.nan, is_in_range)


@contextmanager
def _open_target_events(config: Config, store: EventStore, target: TargetConfig) -> Iterator[_TargetEvents]:
    """Yield the events from the store, or read the source again if the target refers to a column that is no field."""
    stored = next(source for source in store.sources if source.fitted.name == target.source)
    source = config.sources[stored.fitted.name]
    value_types = {field.name: str(field.plugin.reads) for field in stored.fitted.input_fields}
    # A target may refer to a field by its column or by its name. The name takes precedence.
    field_by_alias = {normalize_column_name(source.fields[name].column): name for name in value_types}
    field_by_alias |= {normalize_column_name(name): name for name in value_types}
    references = filter(None, [*target.where, target.field])
    field_by_reference = {name: field_by_alias.get(normalize_column_name(name), name) for name in references}
    needs_numbers = target.aggregate != "count"
    if needs_numbers and value_types.get(field_by_reference[str(target.field)], "number") != "number":
        raise InputError(f"target {target.name!r}: `field` {target.field!r} is not an amount; name one that is")

    undeclared_columns = [name for name in field_by_reference.values() if name not in value_types]
    if not undeclared_columns:
        is_event = ~stored.empty if source.snapshot else np.ones(len(stored.time), bool)
        columns = {reference: stored.values[name] for reference, name in field_by_reference.items()}
        yield _TargetEvents(store.user_ids, stored.offsets, stored.time, is_event, columns)
        return

    fields = {name: source.fields[name] for name in value_types}
    for name in undeclared_columns:
        is_amount = needs_numbers and name == target.field
        value_types[name] = "number" if is_amount else "category"
        fields[name] = FieldSpec.parse({"kind": "amount" if is_amount else "category", "column": name})
    with create_temporary_directory() as directory:
        events = sort_events(
            stored.fitted.name,
            source.model_copy(update={"fields": fields}),
            list(value_types.values()),
            stored.read_options.inferred_formats,
            directory / "events",
        )
        table = events.table
        is_event = ~table["empty"].to_numpy() if source.snapshot else np.ones(len(table), bool)
        columns = {reference: table[f"f{list(fields).index(name)}"] for reference, name in field_by_reference.items()}
        offsets = np.append(0, np.cumsum(events.event_counts))
        yield _TargetEvents(events.user_ids, offsets, table["time"].to_numpy(), is_event, columns)
