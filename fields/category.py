"""The `category` field kind: a frequency-ordered vocabulary with hash buckets for its tail."""

from hashlib import blake2b
from typing import Any

import numpy as np
import pyarrow as pa
import pydantic

from autorisk.batch import ArrayCodes
from autorisk.fields.tokens import MISSING_TOKEN, RESERVED_TOKEN_COUNT, UNKNOWN_TOKEN
from autorisk.options import Options
from autorisk.plugins import Column, Field
lazy from autorisk.batch import Codes
lazy from autorisk.fields.table import TokenTable


class CategoryField(Field):
    """One token per event.

    The `max_values` most frequent values have their own tokens, and other known values share hash buckets. Unseen
    values, and those below the thresholds of `utils.k_anonymity`, are `[UNK]`.
    """

    class Settings(Options):
        min_count: int = pydantic.Field(
            3, ge=1, description="a value of fewer users is `[UNK]`; most values also need 20 users"
        )
        max_values: int = pydantic.Field(
            16_384, ge=1, description="the number of most frequent values that have their own embedding"
        )
        hash_buckets: int = pydantic.Field(8192, ge=1, description="embeddings that the other known values share")
        personal: bool | None = pydantic.Field(
            None,
            description="`true` stores no value, `false` all that reach `min_count`. By default inferred per value",
        )

    reads = "category"
    supports_array_codes = True

    def fit(self, column: Column) -> dict[str, Any]:
        values = column.shared_values(self.settings.min_count, self.settings.personal)
        return {"hashes": _hash_values(values), "values": values[: self.settings.max_values].to_pylist()}

    def restore(self, state: dict[str, Any]) -> None:
        self._top_values: list[str | None] = state["values"]  # None marks a value that must not be displayed.
        hashes = state["hashes"]
        top_count = len(self._top_values)
        bucket_count = max(1, min(self.settings.hash_buckets, len(hashes) - top_count))
        bucket_indices = hashes[top_count:] % bucket_count
        token_ids = RESERVED_TOKEN_COUNT + np.concatenate([np.arange(top_count), top_count + bucket_indices])
        order = np.argsort(hashes)
        # A sentinel at the end keeps the result of every binary search in bounds.
        self._sorted_hashes = np.append(hashes[order], np.iinfo(np.int64).max)
        self._token_ids = np.append(token_ids[order], UNKNOWN_TOKEN)
        self._token_count = int(self._token_ids.max()) + 1

    @property
    def tokens(self) -> int:
        return self._token_count

    def name_of(self, token: int) -> str | None:
        """Return the value of `token`, or None for a reserved token or a hash bucket."""
        index = token - RESERVED_TOKEN_COUNT
        return self._top_values[index] if 0 <= index < len(self._top_values) else None

    def encode(self, values: pa.Array) -> ArrayCodes:
        encoded_values = values.dictionary_encode()
        hashes = _hash_values(encoded_values.dictionary)
        indices = np.searchsorted(self._sorted_hashes, hashes)
        token_ids = np.where(self._sorted_hashes[indices] == hashes, self._token_ids[indices], UNKNOWN_TOKEN)
        token_ids = np.append(token_ids, MISSING_TOKEN).astype(np.int32)  # Nulls index the appended entry.
        return ArrayCodes(token_ids[encoded_values.indices.fill_null(len(hashes)).to_numpy()])

    def embedding(self, width: int) -> TokenTable:
        return TokenTable(self.tokens, width)

    def count_unknown(self, codes: Codes | ArrayCodes) -> int:
        return int((codes.values == UNKNOWN_TOKEN).sum())


def _hash_values(values: pa.Array) -> np.ndarray:
    """Return the 64-bit BLAKE2b hash of each string."""
    digests = (blake2b(value, digest_size=8).digest() for value in values.cast(pa.large_binary()).to_pylist())
    return np.frombuffer(b"".join(digests), dtype="<i8")
