"""Transitions: events of one type that are soon followed by one of another, such as a reminder by a repayment."""

from typing import NamedTuple

import numpy as np

from autorisk.clock import MICROSECONDS_PER_DAY
from autorisk.features.aggregates.columns import (
    FeatureMatrixBuilder,
    FeatureUnit,
    Variant,
    format_duration,
    format_value_name,
)
from autorisk.features.aggregates.plan import AggregatePlan
from autorisk.features.segment_ops import HistorySegments
from autorisk.features.source_events import SourceEvents

NO_EVENT_TYPE = -1


class EventTransitions(NamedTuple):
    """The events of several sources, merged and sorted by sample and time. All arrays have shape [event_count]."""

    sample_indices: np.ndarray
    event_types: np.ndarray  # Indices into `AggregatePlan.list_event_types()`, or NO_EVENT_TYPE.
    next_event_types: np.ndarray  # The type of the next event, or NO_EVENT_TYPE if none follows within the window.


def find_transitions(
    plan: AggregatePlan, events_by_source: dict[str, SourceEvents], window_days: float
) -> EventTransitions:
    """Pair each event with the very next one of its sample, if the gap is positive and at most `window_days`."""
    source_arrays = []
    type_offset = 0
    for source_name, (field_name, tokens) in plan.get_event_type_tokens().items():
        events = events_by_source[source_name]
        token_indices, _ = events.read_token_indices(field_name, tokens)
        type_by_token_index = np.append(np.arange(type_offset, type_offset + len(tokens)), NO_EVENT_TYPE)
        source_arrays.append((events.histories.index, events.times, type_by_token_index.take(token_indices)))
        type_offset += len(tokens)

    sample_indices, times, event_types = source_arrays[0]
    if len(source_arrays) > 1:
        sample_indices, times, event_types = map(np.concatenate, zip(*source_arrays, strict=True))
        order = np.lexsort((times, sample_indices))
        sample_indices = sample_indices[order]
        times = times[order]
        event_types = event_types[order]

    gaps = np.diff(times)
    is_same_sample = sample_indices[1:] == sample_indices[:-1]
    followed_indices = np.flatnonzero(is_same_sample & (gaps > 0) & (gaps <= int(window_days * MICROSECONDS_PER_DAY)))
    next_event_types = np.full(len(event_types), NO_EVENT_TYPE)
    next_event_types[followed_indices] = event_types[1:].take(followed_indices)
    return EventTransitions(sample_indices, event_types, next_event_types)


def add_transition_rates(
    builder: FeatureMatrixBuilder, plan: AggregatePlan, events_by_source: dict[str, SourceEvents]
) -> None:
    """Add, for each of `plan.transitions`, the share of events of its first type that the second type follows."""
    type_definitions = plan.list_event_types()
    type_count = len(type_definitions)
    transition_count = len(plan.transitions)
    sample_indices, event_types, next_types = find_transitions(plan, events_by_source, plan.transition_window_days)
    sample_count = next(iter(events_by_source.values())).histories.sample_count
    histories = HistorySegments(sample_indices, sample_count)
    counts_by_type = histories.split(event_types - NO_EVENT_TYPE, type_count + 1).counts[1:]

    # Unplanned pairs map to `transition_count`. NO_EVENT_TYPE indexes the extra last row and column.
    transition_by_pair = np.full((type_count + 1, type_count + 1), transition_count)
    transition_by_pair[*np.transpose(plan.transitions)] = np.arange(transition_count)
    followed_indices = np.flatnonzero(next_types != NO_EVENT_TYPE)
    transition_indices = transition_by_pair[event_types[followed_indices], next_types[followed_indices]]
    counts_by_transition = histories.select(followed_indices).split(transition_indices, transition_count + 1).counts

    window, window_text = format_duration(plan.transition_window_days)
    for (from_index, to_index), counts in zip(plan.transitions, counts_by_transition[:-1], strict=True):
        from_type = type_definitions[from_index]
        to_type = type_definitions[to_index]
        source_prefix = "" if from_type.source == to_type.source else f"{to_type.source} "
        from_value = format_value_name(from_type.value)
        to_value = format_value_name(to_type.value)
        key_suffix = f"[{from_type.value}][{to_type.source}.{to_type.value}]"
        builder.source = from_type.source
        builder.add(
            counts / counts_by_type[from_index],
            from_type.field,
            "followed",
            f"share of events where {from_type.field} is {from_value} that are followed within {window_text} "
            f"by one where {source_prefix}{to_type.field} is {to_value}",
            FeatureUnit.SHARE,
            [Variant(key_suffix, window=window, value=f"{from_value}.{to_type.source}.{to_value}")],
            secondary_field=f"{to_type.source}.{to_type.field}",
        )
