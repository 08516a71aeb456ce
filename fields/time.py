"""The `time` field kind: the gap to the previous event, the age at the cutoff, the hour and the weekday."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import torch
lazy from torch import Tensor

from autorisk.batch import ArrayCodes
from autorisk.clock import MICROSECONDS_PER_HOUR, MICROSECONDS_PER_SECOND
from autorisk.fields.tokens import MISSING_TOKEN
from autorisk.plugins import Column, Field
from autorisk.utils.ragged import compute_offsets
lazy from autorisk.batch import Codes, Timing
lazy from autorisk.fields.time_embedding import TimeEmbedding

_MAX_DURATION_EXPONENT = 30  # 2**30 seconds are 34 years.
_DURATION_BUCKET_COUNT = 2 * _MAX_DURATION_EXPONENT + 2  # Both signs, zero and `MISSING_TOKEN`.
# The vocabulary sizes of the gap, the age, the hour and the weekday. Each includes `MISSING_TOKEN`.
_COMPONENT_SIZES = [_DURATION_BUCKET_COUNT, _DURATION_BUCKET_COUNT, 1 + 24, 1 + 7]
_AGE_COMPONENT_INDEX = 1
AGE_ROWS = slice(_DURATION_BUCKET_COUNT, 2 * _DURATION_BUCKET_COUNT)  # In the embedding table.
_NULL_TIMESTAMP = np.iinfo(np.int64).min


class TimeField(Field):
    """The field of the event time, which every timed source has. It can also encode other times, such as a due date."""

    reads = "time"
    positional = True
    supports_array_codes = True

    def fit(self, column: Column) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass

    def encode(self, values: pa.Array) -> ArrayCodes:
        """Return each timestamp and its local time in hours since 1970, shape [event_count, 2]."""
        timestamps = values.cast(pa.int64()).fill_null(_NULL_TIMESTAMP).to_numpy()
        local_times = pc.local_timestamp(values).cast(pa.int64()).fill_null(0).to_numpy()
        return ArrayCodes(np.stack([timestamps, local_times // MICROSECONDS_PER_HOUR], axis=1))

    def in_sequence(self, codes: Codes, timing: Timing) -> Codes:
        """Return the tokens of the gap, the age, the hour and the weekday, shape [event_count, 4]."""
        timestamps, local_hours = np.ascontiguousarray(codes.values.numpy().T)
        local_days = local_hours // 24
        tokens = np.empty((len(timestamps), len(_COMPONENT_SIZES)), np.int16)
        gap_tokens = _bucketize_durations(timestamps - timing.previous_time.numpy())
        gap_tokens[timing.is_first.numpy()] = MISSING_TOKEN
        tokens[:, 0] = gap_tokens
        tokens[:, 1] = _bucketize_durations(timing.cut_off.numpy() - timestamps)
        # NumPy vectorizes integer division, but not the remainder.
        tokens[:, 2] = 1 + local_hours - 24 * local_days
        tokens[:, 3] = 1 + local_days - 7 * (local_days // 7)
        tokens[np.flatnonzero(timestamps == _NULL_TIMESTAMP)] = MISSING_TOKEN
        return Codes(torch.from_numpy(tokens))

    def count_ages(
        self, timestamps: np.ndarray, starts: np.ndarray, ends: np.ndarray, cutoff_times: np.ndarray
    ) -> Tensor:
        """Compute for each cutoff the histogram of the age tokens of `timestamps[start:end]`.

        Args:
            timestamps: Event times in microseconds, shape [event_count].
            starts: Inclusive range starts, shape [cutoff_count].
            ends: Exclusive range ends, shape [cutoff_count].
            cutoff_times: In microseconds, shape [cutoff_count].

        Returns:
            Float counts with one row per cutoff and one column for each of `AGE_ROWS`.
        """
        # Run-length encoding, so that equal consecutive timestamps are bucketed once.
        is_run_start = np.ones(len(timestamps) + 1, bool)
        is_run_start[1:-1] = timestamps[1:] != timestamps[:-1]
        is_run_start[starts] = True
        is_run_start[ends] = True
        run_offsets = np.flatnonzero(is_run_start)

        first_runs = np.searchsorted(run_offsets, starts)
        run_counts = np.searchsorted(run_offsets, ends) - first_runs
        run_indices = np.arange(run_counts.sum()) + np.repeat(first_runs - compute_offsets(run_counts), run_counts)
        run_times = timestamps[run_offsets[:-1]][run_indices]
        age_tokens = _bucketize_durations(np.repeat(cutoff_times, run_counts) - run_times)
        age_tokens = np.where(run_times == _NULL_TIMESTAMP, MISSING_TOKEN, age_tokens)

        cutoff_count = len(run_counts)
        bin_indices = np.repeat(np.arange(cutoff_count) * _DURATION_BUCKET_COUNT, run_counts) + age_tokens
        counts = np.bincount(bin_indices, np.diff(run_offsets)[run_indices], cutoff_count * _DURATION_BUCKET_COUNT)
        return torch.from_numpy(counts).float().view(-1, _DURATION_BUCKET_COUNT)

    def embedding(self, width: int) -> TimeEmbedding:
        return TimeEmbedding(_COMPONENT_SIZES, _AGE_COMPONENT_INDEX, width)


def _bucketize_durations(microseconds: np.ndarray) -> np.ndarray:
    """Return signed base-2 logarithmic buckets of the durations in seconds, as tokens above `MISSING_TOKEN`."""
    seconds = np.abs(microseconds) // MICROSECONDS_PER_SECOND
    exponents = np.frexp(seconds.astype(np.float64))[1].clip(max=_MAX_DURATION_EXPONENT)
    return 1 + _MAX_DURATION_EXPONENT + np.where(microseconds < 0, -exponents, exponents)
