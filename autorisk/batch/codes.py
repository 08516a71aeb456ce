"""The encoded values of a field, as tensors."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autorisk.utils.ragged import gather_ragged


class Codes(NamedTuple):
    """The encoded values of one field for several events.

    Attributes:
        values: Shape [event_count, ...], or with `offsets` the concatenated values of all events.
        offsets: Shape [event_count + 1]. Event i has `values[offsets[i] : offsets[i + 1]]`.
        rows: For a field with a `Vectorizer`, each event's row index in `vectors`, shape [event_count].
        vectors: The vectorizer's output for each distinct input, shape [input_count, width + 1].
    """

    values: Tensor
    offsets: Tensor | None = None
    rows: Tensor | None = None
    vectors: Tensor | None = None

    @classmethod
    def of(cls, values: np.ndarray, offsets: np.ndarray | None = None) -> Codes:
        """Create codes from copies of NumPy arrays."""
        return cls(torch.tensor(values), None if offsets is None else torch.tensor(offsets, dtype=torch.int64))

    @classmethod
    def from_numpy(cls, *arrays: np.ndarray | None) -> Codes:
        """Create codes that share memory with one array for each attribute. They must not be modified."""
        return cls._make(None if array is None else _convert_to_tensor(array) for array in arrays)

    @property
    def event_count(self) -> int:
        """The number of events."""
        return len(self.values) if self.offsets is None else len(self.offsets) - 1

    def take(self, event_indices: Tensor) -> Codes:
        """Return the codes of the events at `event_indices`, in that order. Ragged codes must be on the CPU."""
        if not self.values.is_cpu:
            rows = None if self.rows is None else self.rows[event_indices]
            return Codes(self.values[event_indices], None, rows, self.vectors)
        # NumPy has less overhead than torch, and starts no threads of its own in a loader thread.
        indices = event_indices.numpy()
        rows = None if self.rows is None else torch.from_numpy(self.rows.numpy().take(indices, axis=0))
        if self.offsets is None:
            return Codes(torch.from_numpy(self.values.numpy().take(indices, axis=0)), None, rows, self.vectors)
        values, offsets = gather_ragged(self.values.numpy(), self.offsets.numpy(), indices)
        return Codes(torch.from_numpy(values), torch.from_numpy(offsets), rows, self.vectors)

    def drop_unused_vectors(self) -> Codes:
        """Return codes whose `vectors` has only the rows that these events refer to."""
        if self.rows is None or self.vectors is None:
            return self
        used_rows, rows = self.rows.unique(return_inverse=True)
        return self._replace(rows=rows, vectors=self.vectors.index_select(0, used_rows))

    def compute_event_indices(self) -> Tensor:
        """Return the event index of each element of `values`."""
        if self.offsets is None:
            return torch.arange(len(self.values), device=self.values.device)
        if self.offsets.is_cpu and not torch.compiler.is_compiling():  # NumPy is several times faster.
            return torch.from_numpy(np.arange(self.event_count).repeat(np.diff(self.offsets.numpy())))
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.values))


def _convert_to_tensor(array: np.ndarray) -> Tensor:
    """Wrap `array` without a copy, also if it is a read-only memory map."""
    if array.flags.writeable:
        return torch.from_numpy(array)
    # `from_numpy` warns about read-only memory, and warning filters are not thread-safe. DLPack needs no filter.
    return torch.from_dlpack(array)
