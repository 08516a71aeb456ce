"""Identify the scored samples whose labels a scorer was fitted on."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.data.samples import SampleKeys


def mark_training_samples(training_keys: pa.Table | None, samples: SampleKeys, last_as_of: int | None) -> pa.Array:
    """Compute the `trained_on` column.

    A sample is a training sample if it has the user of one, and either its id or its cut-off. If the two tables share
    neither of those columns, the user alone decides.

    Args:
        training_keys: The key columns of the training samples. None for a model directory on its own.
        samples: The samples being scored.
        last_as_of: The latest cut-off of a training sample, in microseconds.

    Returns:
        One Boolean for each sample. Without `training_keys`, it is false after `last_as_of` and otherwise null.
    """
    if training_keys is None:
        is_unknown = np.ones(len(samples), bool)
        if samples.as_of is not None and last_as_of is not None:
            is_unknown = samples.as_of <= last_as_of
        return pa.array(np.zeros(len(samples), bool), mask=is_unknown)
    sample_keys = pa.table(samples.get_key_columns())
    training_keys = training_keys.filter(pc.is_in(training_keys["user"], samples.user_ids))  # joining all is slow
    shared_columns = set(training_keys.column_names) & set(sample_keys.column_names)
    composite_keys = [[name] for name in ("id", "as_of") if name in shared_columns] or [[]]
    matches = [
        pc.is_in(_join_with_user(sample_keys, names), _join_with_user(training_keys, names)).to_numpy()
        for names in composite_keys
    ]
    return pa.array(np.any(matches, axis=0))


def _join_with_user(table: pa.Table, column_names: list[str]) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(table["user"], *(table[name].cast(pa.string()) for name in column_names), "\0")
