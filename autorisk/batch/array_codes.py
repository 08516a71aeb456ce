"""The encoded values of a field, as NumPy arrays."""

from typing import NamedTuple

import numpy as np

from autorisk.utils.ragged import gather_ragged
lazy from autorisk.batch.codes import Codes


class ArrayCodes(NamedTuple):
    """The NumPy counterpart of `Codes`, with the same attributes. The event store holds these, and needs no torch."""

    values: np.ndarray
    offsets: np.ndarray | None = None
    rows: np.ndarray | None = None
    vectors: np.ndarray | None = None

    @classmethod
    def from_tensors(cls, codes: Codes) -> ArrayCodes:
        """Create arrays that share memory with the CPU tensors of `codes`."""
        return cls._make(None if tensor is None else tensor.numpy() for tensor in codes)

    @property
    def event_count(self) -> int:
        """The number of events."""
        return len(self.values) if self.offsets is None else len(self.offsets) - 1

    def take(self, event_indices: np.ndarray) -> ArrayCodes:
        """Return the codes of the events at `event_indices`, in that order. `vectors` is shared, not copied."""
        rows = None if self.rows is None else self.rows.take(event_indices, axis=0)
        if self.offsets is None:
            return ArrayCodes(self.values.take(event_indices, axis=0), None, rows, self.vectors)
        values, offsets = gather_ragged(self.values, self.offsets, event_indices)
        return ArrayCodes(values, offsets, rows, self.vectors)

    def compute_event_indices(self) -> np.ndarray:
        """Return the event index of each element of `values`."""
        event_indices = np.arange(self.event_count)
        return event_indices if self.offsets is None else event_indices.repeat(np.diff(self.offsets))

    def to_tensors(self) -> Codes:
        """Return tensors that share memory with these arrays."""
        return Codes.from_numpy(*self)
