"""Compute all aggregates of a plan for a batch of samples.

Every statistic reduces events by sample, by sample and window, or by sample and category value. No reduction crosses
samples, so a sample's features do not depend on its batch.
"""

import numpy as np

from autorisk.data.event_store import EventStore
from autorisk.data.point_in_time import EventSequences
from autorisk.features.aggregates.activity import add_activity_statistics
from autorisk.features.aggregates.amounts import (
    AmountSummary,
    add_level_statistics,
    add_quantity_statistics,
    add_ratio_statistics,
)
from autorisk.features.aggregates.categories import add_diversity_statistics, add_value_statistics
from autorisk.features.aggregates.columns import FeatureMatrixBuilder
from autorisk.features.aggregates.current_event import add_current_event_statistics
from autorisk.features.aggregates.plan import AggregatePlan
from autorisk.features.aggregates.snapshots import add_date_counts, add_snapshot_changes
from autorisk.features.aggregates.source_builder import SourceFeatureBuilder
from autorisk.features.aggregates.transitions import add_transition_rates
from autorisk.features.source_events import split_events_by_source


def compute_aggregates(plan: AggregatePlan, store: EventStore, sequences: EventSequences) -> FeatureMatrixBuilder:
    """Compute every column of `plan`, with one row for each sequence."""
    events_by_source = split_events_by_source(store, sequences)
    matrix_builder = FeatureMatrixBuilder()
    with np.errstate(all="ignore"):  # An undefined statistic is NaN or infinite here, and NaN in the matrix.
        for source in plan.sources:
            matrix_builder.source = source.name
            _add_source_statistics(SourceFeatureBuilder(matrix_builder, source, events_by_source[source.name]))
        if plan.transitions:
            add_transition_rates(matrix_builder, plan, events_by_source)
    return matrix_builder


def _add_source_statistics(builder: SourceFeatureBuilder) -> None:
    """Add each field's most informative statistics first, because column selection drops the last ones."""
    plan = builder.plan
    if plan.includes_as_of:
        add_current_event_statistics(builder)
    add_activity_statistics(builder)
    for field, window_days in plan.date_window_days.items():
        add_date_counts(builder, field, window_days)
    if plan.item_field:
        add_snapshot_changes(builder, plan.item_field)
    amounts = {}
    for field in plan.amount_fields:
        amounts[field] = AmountSummary(builder.events.read_numbers(field), builder, *builder.describe_amount(field))
        add_level_statistics(builder, field, amounts[field])
        if field not in plan.constant_amount_fields:
            add_quantity_statistics(builder, field, amounts[field])
    for numerator_field, denominator_field in plan.ratio_pairs:
        add_ratio_statistics(builder, numerator_field, denominator_field, amounts)
    for category in plan.categories:
        add_value_statistics(builder, category, amounts)
        add_diversity_statistics(builder, category.name)
