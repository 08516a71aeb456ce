"""Divide the samples into groups by each protected column, without naming a value that may identify a person."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.features.user_features import read_raw_text
from autorisk.utils.k_anonymity import find_public_values
from autorisk.utils.rounding import format_significant

MIN_USERS_PER_GROUP = 5  # k-anonymity: the name or the metrics of a smaller group would describe individuals.
MISSING_GROUP = "(missing)"
OTHER_GROUP = "(other)"
_MAX_GROUPS = 12
_MIN_NUMERIC_FRACTION = 0.9
_BIN_EDGE_DIGITS = 4  # Enough to distinguish the quartiles, without disclosing an individual's exact value.


class ProtectedGroups(NamedTuple):
    """The groups of one protected column."""

    names: list[str]
    group_indices: np.ndarray  # Index into `names` for each sample.


def read_protected_groups(labeled: LabeledDataset) -> dict[str, ProtectedGroups]:
    """Return the groups of each column in `samples.protected`, by column name."""
    column_names = labeled.samples_config.protected
    if not column_names:
        return {}
    columns = read_raw_text(labeled.samples_config, column_names)
    return {
        name: assign_groups(name, values.to_pandas(), labeled.dataset.samples.user_ids)
        for name, values in zip(column_names, columns, strict=True)
    }


def assign_groups(column_name: str, values: pd.Series, user_ids: pa.Array) -> ProtectedGroups:
    """Group the samples by value, or by quartile if the column has many distinct numbers.

    Values that are rare or may identify a person are merged into `OTHER_GROUP`.

    Args:
        column_name: The protected column.
        values: The raw text of each sample.
        user_ids: The user of each sample.
    """
    values = values.str.lower()
    numbers = pd.to_numeric(values, errors="coerce").where(np.isfinite)
    is_binned = numbers.nunique() > _MAX_GROUPS and numbers.count() >= _MIN_NUMERIC_FRACTION * values.count()
    if is_binned:
        values = _bin_into_quartiles(numbers)
    user_counts = user_ids.to_pandas().groupby(values).nunique()
    is_public = user_counts >= MIN_USERS_PER_GROUP
    if not is_binned:
        distinct_ids = pc.utf8_lower(user_ids.unique())
        distinct_values = pa.array(user_counts.index, pa.string())
        is_public &= find_public_values(
            column_name, distinct_values, user_counts.to_numpy(), len(distinct_ids), distinct_ids
        )
    public_values = user_counts[is_public].nlargest(_MAX_GROUPS).index
    group_names = values.where(values.isin(public_values), OTHER_GROUP).where(values.notna(), MISSING_GROUP)
    group_indices, names = pd.factorize(group_names, sort=True)
    return ProtectedGroups(list(names), group_indices)


def _bin_into_quartiles(numbers: pd.Series) -> pd.Series:
    """Replace each number with the range of its quartile, as text."""

    def format_edge(edge: float) -> str:
        return format_significant(edge, _BIN_EDGE_DIGITS)

    quartiles = numbers.groupby(pd.qcut(numbers, 4, labels=False, duplicates="drop"))
    ranges = quartiles.min().map(format_edge) + " to " + quartiles.max().map(format_edge)
    return quartiles.ngroup().map(dict(enumerate(ranges)))
