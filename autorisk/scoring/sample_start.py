"""When `as_of` overrides all cut-offs, a sample exists only from its own cut-off on, such as a loan once granted."""

import logging

import numpy as np

from autorisk.clock import MIN_TIMESTAMP
from autorisk.config import SamplesConfig
from autorisk.data.dataset import Dataset
from autorisk.data.samples import has_column, iter_sample_rows, open_sample_table
from autorisk.errors import InputError

logger = logging.getLogger(__name__)


def read_start_times(samples: SamplesConfig | None) -> np.ndarray | None:
    """Read the `as_of` column in microseconds, with `MIN_TIMESTAMP` for a null. Return None if it is absent."""
    if not samples or not samples.as_of or samples.path is None:
        return None
    with open_sample_table(samples, [samples.as_of]) as table:
        if not has_column(table, samples.as_of):
            return None
        parser = table.create_timestamp_parser(samples.as_of, "earliest")
        chunks = []
        for batch in iter_sample_rows(table, samples, [samples.user, samples.as_of]):
            with batch.open_column(samples.as_of) as values:
                chunks.append(parser.parse(values)["instant"].fill_null(MIN_TIMESTAMP).to_numpy())
    return np.concatenate(chunks)


def find_started_samples(dataset: Dataset) -> np.ndarray | slice:
    """Return the samples whose start time is not after their cut-off. Raise `InputError` if there are none."""
    start_times = read_start_times(dataset.config.samples)
    if start_times is None:
        return slice(None)
    indices = np.flatnonzero(start_times <= dataset.samples.cutoff_times)
    if not len(indices):
        raise InputError("as_of: every sample's own cut-off is later, so none existed yet; give a later date")
    excluded_count = len(start_times) - len(indices)
    if excluded_count:
        logger.warning("Left out %s samples whose own cut-off is after --as-of", f"{excluded_count:,}")
    return indices
