"""Conversion between user ids and user indices."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.errors import InputError

_MIN_OVERLAP_FRACTION = 0.01  # of the users of the smaller table


def factorize_user_ids(ids: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the unique ids in ascending order, and the int32 index of each element of `ids` among them."""
    encoded = ids.dictionary_encode()
    order = pc.sort_indices(encoded.dictionary)
    ranks = np.empty(len(order), np.int32)
    ranks[order.to_numpy()] = np.arange(len(order))
    return encoded.dictionary.take(order), ranks[encoded.indices.to_numpy()]


def find_user_indices(ids: pa.Array, user_ids: pa.Array) -> np.ndarray:
    """Return the index in `user_ids` of each element of `ids`, or -1 if it is absent."""
    return pc.index_in(ids, user_ids).fill_null(-1).to_numpy().astype(np.int64)


def check_user_overlap(config_key: str, ids: pa.Array, other_ids: pa.Array, extra_hint: str = "") -> None:
    """Raise `InputError` if a table shares almost none of its users with the other tables.

    Args:
        config_key: The table's key in the config, for the message.
        ids: The table's unique user ids.
        other_ids: The unique user ids of the other tables.
        extra_hint: Text to append to the message.
    """
    shared_count = pc.is_in(ids, other_ids).true_count
    if shared_count < _MIN_OVERLAP_FRACTION * min(len(ids), len(other_ids)):
        raise InputError(
            f"{config_key}: only {shared_count} of its {len(ids):,} users are in the other tables "
            f"(it has {ids[0].as_py()!r}, they have {other_ids[0].as_py()!r}); "
            f"check that `user` names the same ids in every table{extra_hint}"
        )
