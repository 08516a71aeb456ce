"""Deep feature synthesis with featuretools."""

from functools import cached_property

import featuretools
import numpy as np
import pandas as pd
from featuretools import primitives
from woodwork.column_accessor import WoodworkColumnAccessor
from woodwork.table_accessor import WoodworkTableAccessor

from benchmarks.baselines.histories import Histories

# featuretools 1.31 stores a table's types on its accessor, and relies on pandas 2 caching that accessor.
for pandas_class, accessor_class in {pd.DataFrame: WoodworkTableAccessor, pd.Series: WoodworkColumnAccessor}.items():
    pandas_class.ww = cached_property(accessor_class)
    pandas_class.ww.__set_name__(pandas_class, "ww")


def _vectorize_primitive(name: str) -> type:
    """Return a primitive that calls pandas' own aggregation, as on pandas 2, and not a function for each sample."""
    return type(name, (getattr(primitives, name),), {"get_function": lambda self: name.lower()})


_PER_TYPE_PRIMITIVES = [primitives.Count, *map(_vectorize_primitive, ["Sum", "Mean", "Min", "Max", "Std", "Last"])]
_PRIMITIVES = [
    *_PER_TYPE_PRIMITIVES,
    primitives.NumUnique,
    primitives.Mode,
    *map(_vectorize_primitive, ["Skew", "First"]),
]


def synthesize_features(histories: Histories) -> np.ndarray:
    """Return a [sample_count, width] matrix of aggregates over all visible events, and over those of each type.

    Each sample gets a copy of its visible events. That is much faster than featuretools' cutoff times when no two
    samples share one. Ages and gaps are aggregated like the amounts.
    """
    starts, ends = histories.find_visible_ranges(histories.samples)
    sample_indices = np.repeat(np.arange(len(starts)), ends - starts)
    row_indices = np.concatenate([np.arange(start, end) for start, end in zip(starts, ends, strict=True)])
    events = histories.events.iloc[row_indices].reset_index(drop=True)
    events["age"] = (histories.samples.as_of.to_numpy()[sample_indices] - events["at"]) / pd.Timedelta(days=1)
    numeric_columns = [*histories.amounts, "gap", "age"]
    events = events[[*histories.categories, *numeric_columns]].assign(sample=sample_indices, event=events.index)
    for name in histories.categories:  # Integer codes, so that a mode or a last value is a valid input of LightGBM.
        events[name] = events[name].cat.codes.astype("category")

    logical_types = dict.fromkeys(histories.categories, "Categorical") | dict.fromkeys(numeric_columns, "Double")
    entity_set = featuretools.EntitySet()
    entity_set.add_dataframe(pd.DataFrame({"sample": np.arange(len(starts))}), "samples", index="sample")
    entity_set.add_dataframe(events, "events", index="event", logical_types=logical_types | {"sample": "Integer"})
    entity_set.add_relationship("samples", "sample", "events", "sample")
    event_types = list(events[histories.type_field].unique())
    entity_set.add_interesting_values(dataframe_name="events", values={histories.type_field: event_types})
    features, _ = featuretools.dfs(
        entityset=entity_set,
        target_dataframe_name="samples",
        agg_primitives=_PRIMITIVES,
        where_primitives=_PER_TYPE_PRIMITIVES,
        trans_primitives=[],
        max_depth=1,
        primitive_options={name: {"ignore_columns": {"events": ["event"]}} for name in ("first", "last")},
    )
    return features.sort_index().astype("float32").to_numpy()
