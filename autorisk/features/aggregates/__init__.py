"""Named aggregates of each sample's events: counts, recency, amount statistics and their breakdowns by category."""

from autorisk.features.aggregates.columns import AggregateColumn, FeatureUnit
from autorisk.features.aggregates.transformer import AggregateTransformer, compute_column_quantiles

__all__ = ["AggregateColumn", "AggregateTransformer", "FeatureUnit", "compute_column_quantiles"]
