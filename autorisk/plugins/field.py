"""The interface of field kinds, which convert a column's values to codes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
import pyarrow as pa

from autorisk.batch import ArrayCodes
from autorisk.options import Options
lazy from autorisk.batch import Codes, Timing
lazy from autorisk.plugins.modules import FieldEmbedding


class Column(Protocol):
    """The training values of one field. Held-out events are excluded."""

    def shared_values(self, min_users: int, personal: bool | None = None) -> pa.Array:
        """Return the distinct values that may be stored in the model, most frequent first.

        Args:
            min_users: The minimum number of users that must have a value. Possibly personal values need more.
            personal: Whether the column identifies people. None infers it from the column's name and values.
        """

    def shared_texts(self, min_users: int, personal: bool | None = None) -> tuple[pa.Array, np.ndarray, int]:
        """Return a sample of the texts with personal words removed. The arguments are those of `shared_values`.

        Returns:
            The texts, the user index of each, and the number of users that must share a word for it to be stored.
        """

    def sample(self) -> tuple[pa.Array, np.ndarray]:
        """Return a seeded, size-limited sample of the non-null values, and the user index of each."""

    def file(self, key: str) -> Path:
        """Return a path for a large file. If the state has this path under `key`, the file is saved with the model."""


class Vectorizer(Protocol):
    """Computes expensive vectors of texts. The event store caches one vector for each distinct input.

    Attributes:
        width: The dimension of a vector.
    """

    width: int

    def preprocess_values(self, values: pa.Array) -> list[str]:
        """Return the input text for each value. Values with equal inputs share one vector."""

    def compute_vectors(self, inputs: list[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Compute the vectors of `inputs` in batches, in any order.

        Yields:
            Indices into `inputs`, and an array of shape [batch_size, width + 1] with each vector and then its weight.
        """


class Field(ABC):
    """A field kind: how a column is fitted, encoded, embedded and displayed.

    Attributes:
        Settings: The class of `settings`, which defines the field's config keys.
        reads: The input type. `category` and `text` are Arrow strings, `number` is float64, `time` is a timestamp.
        positional: Whether the field describes an event's position in the sequence, and not the event itself.
        ranked: Whether each event has one token that is 0 for a missing value and otherwise increases with the value.
        supports_array_codes: Whether `count_unknown` also accepts `ArrayCodes`, so that calling it needs no torch.
        vectorizer: Computes additional vectors, which are added to the codes.
    """

    Settings: ClassVar[type[Options]] = Options
    reads: ClassVar[Literal["category", "text", "number", "time"]]
    positional: ClassVar[bool] = False
    ranked: ClassVar[bool] = False
    supports_array_codes: ClassVar[bool] = False
    vectorizer: Vectorizer | None = None

    def __init__(self, name: str, settings: Any) -> None:
        self.name = name
        self.settings = settings

    @abstractmethod
    def fit(self, column: Column) -> dict[str, Any]:
        """Return the field's state as JSON values and NumPy arrays. It is saved in the model directory."""

    @abstractmethod
    def restore(self, state: dict[str, Any]) -> None:
        """Load the state that `fit` returned, possibly in another process."""

    @abstractmethod
    def encode(self, values: pa.Array) -> Codes | ArrayCodes:
        """Encode each value independently of the others, always with the same dtype. Must be thread-safe."""

    @abstractmethod
    def embedding(self, width: int) -> FieldEmbedding:
        """Create the trainable module that embeds this field's codes in `width` dimensions."""

    @property
    def tokens(self) -> int:
        """The vocabulary size, or 0 if the codes are not token ids."""
        return 0

    def check(self) -> None:  # noqa: B027
        """Raise `InputError` if a package or file that `fit` needs is missing. Called before any event is read."""

    def outside_digest(self) -> str | None:
        """Return a hash of any input of `fit` other than the column. A change invalidates the cached event store."""
        return None

    def in_sequence(self, codes: Codes, timing: Timing) -> Codes:
        """Return the input of the embedding, given the stored `codes` and the events' `timing` in their sequences."""
        return codes

    def count_unknown(self, codes: Codes) -> int | None:
        """Return the number of `[UNK]` tokens in `codes.values`, or None if the field has no vocabulary."""
        return None

    def name_of(self, token: int) -> str | None:
        """Return the value of `token`, or None if it has none that is safe to display in a report or a reason."""
        return None

    def show(self, value: Any) -> str:
        """Format a raw value for display."""
        return "(missing)" if value is None else str(value)

    def encode_arrays(self, values: pa.Array) -> ArrayCodes:
        """Return the result of `encode` as NumPy arrays. Plugins do not override this."""
        codes = self.encode(values)
        return codes if isinstance(codes, ArrayCodes) else ArrayCodes.from_tensors(codes)

    def count_unknown_arrays(self, codes: ArrayCodes) -> int | None:
        """Call `count_unknown`, with tensors unless `supports_array_codes` is set. Plugins do not override this."""
        supported_codes: Any = codes if self.supports_array_codes else codes.to_tensors()
        return self.count_unknown(supported_codes)
