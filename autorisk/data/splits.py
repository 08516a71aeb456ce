"""The rules that separate what training may see from what is held out."""

from hashlib import blake2b

import numpy as np
import pyarrow as pa

from autorisk.clock import MAX_TIMESTAMP, MIN_TIMESTAMP
from autorisk.config import Config
from autorisk.data.external_sort import EventTables
from autorisk.data.samples import SampleKeys, TimestampKinds, get_common_timestamp_kind, parse_timestamp
from autorisk.data.users import find_user_indices


def get_oot_start(config: Config, timestamp_kinds: TimestampKinds, samples: SampleKeys | None) -> int | None:
    """Return the start of the out-of-time test period (`split.oot_from`) in microseconds, or None without one."""
    if not config.split or config.split.oot_from is None:
        return None
    cutoff_kind = samples.timestamp_kind if samples else None
    timestamp_kind = get_common_timestamp_kind(timestamp_kinds | {"samples.as_of": cutoff_kind})
    return parse_timestamp(config.split.oot_from, "split.oot_from", config, timestamp_kind)


def compute_training_cutoffs(
    config: Config, events: EventTables, samples: SampleKeys | None
) -> tuple[np.ndarray, np.ndarray]:
    """Compute for each user the timestamp from which schema fitting and pretraining may see no event.

    | split | withheld events of sources with a time column |
    |---|---|
    | `oot_from` | everyone's, from that date |
    | `column` | a held-out user's from their first `as_of`, and everyone's from the last held-out `as_of` |
    | none | each user's from their first `as_of`, because cross-validation tests every sample |

    Returns:
        The cutoffs for sources with a time column and those for sources without one, each of shape [user_count].
        `MIN_TIMESTAMP` hides all of a user's events, and `MAX_TIMESTAMP` none.
    """
    oot_start = get_oot_start(config, events.timestamp_kinds, samples)
    size = len(events.user_ids) + 1  # the extra element absorbs the index -1 of users without events
    timed_cutoffs = np.full(size, MAX_TIMESTAMP if oot_start is None else oot_start)
    untimed_cutoffs = np.full(size, MAX_TIMESTAMP)
    if samples:
        user_indices = find_user_indices(samples.user_ids, events.user_ids)
        held_out_mask = samples.get_held_out_mask(oot_start)
        held_out_users = user_indices[held_out_mask]
        untimed_cutoffs[held_out_users] = MIN_TIMESTAMP
        if samples.as_of is None:
            timed_cutoffs[held_out_users] = MIN_TIMESTAMP
        elif oot_start is None and held_out_mask.any():
            timed_cutoffs[:] = samples.as_of[held_out_mask].max()
            has_held_out_user = np.isin(user_indices, held_out_users)
            np.minimum.at(timed_cutoffs, user_indices[has_held_out_user], samples.as_of[has_held_out_user])
        elif oot_start is None:
            np.minimum.at(timed_cutoffs, user_indices, samples.as_of)
    return timed_cutoffs[:-1], untimed_cutoffs[:-1]


def get_pretraining_label_mask(user_ids: pa.Array) -> np.ndarray:
    """Return True for the half of the users whose labels a pretraining task may see.

    Their embeddings then leak their labels, so no downstream model is fitted or evaluated on them. The mask is a hash
    of the id alone, so it is stable under any change to the samples.
    """
    encoded = user_ids.dictionary_encode()
    hashes = [blake2b(user_id.encode(), digest_size=1).digest()[0] for user_id in encoded.dictionary.to_pylist()]
    return (np.array(hashes, np.uint8) % 2 == 0)[encoded.indices.to_numpy()]
