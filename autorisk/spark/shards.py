"""The shuffle format between the two stages.

A *bucket* is a hash partition of the users. A *shard* is a pickled chunk of one bucket's events or samples, and is one
row of the shuffled DataFrame. Each shard has a fixed cost, so input batches are coalesced before they are partitioned.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from autorisk.data.samples import SampleKeys, TimestampKinds, get_common_timestamp_kind
from autorisk.spark.tasks import UserMatrices

SHARD_SCHEMA = "bucket long, position long, shard binary"
_COALESCED_BATCH_BYTES = 2**25


class EventShard(NamedTuple):
    """Parsed events of one source. `ipc_stream` is in Arrow's IPC format, which is several times faster than pickle."""

    source_name: str
    timestamp_kinds: TimestampKinds
    ipc_stream: bytes


class SampleShard(NamedTuple):
    """Parsed samples.

    Attributes:
        keys: The samples' keys.
        positions: Sort key of each sample, which restores the input order.
        start_times: Each sample's own cut-off, if a global `as_of` overrides it.
        user_matrices: The samples' features and baseline.
    """

    keys: SampleKeys
    positions: np.ndarray
    start_times: np.ndarray | None
    user_matrices: UserMatrices


@dataclass
class Bucket:
    """The deserialised shards of one bucket."""

    event_batches: dict[str, list[pa.RecordBatch]] = field(default_factory=lambda: defaultdict(list))  # by source
    timestamp_kinds: TimestampKinds = field(default_factory=dict)
    sample_shards: list[SampleShard] = field(default_factory=list)

    def add_shard(self, shard: EventShard | SampleShard) -> None:
        """Append the rows of `shard`."""
        if isinstance(shard, SampleShard):
            self.sample_shards.append(shard)
            return
        self.event_batches[shard.source_name].extend(pa.ipc.open_stream(shard.ipc_stream))
        for config_key, kind in shard.timestamp_kinds.items():
            if not kind:
                continue
            # Conflicting kinds are both recorded, so that building the dataset rejects them by name.
            is_conflict = self.timestamp_kinds.get(config_key, kind) != kind
            self.timestamp_kinds[f"{config_key} of another partition" if is_conflict else config_key] = kind


def partition_by_hash(user_ids: pa.Array, bucket_count: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each non-empty bucket's index and its row indices. The hash is the same in every process."""
    if not len(user_ids):
        return
    encoded = user_ids.dictionary_encode()
    hashes = pd.util.hash_array(encoded.dictionary.to_numpy(zero_copy_only=False), categorize=False)
    bucket_indices = (hashes % bucket_count).astype(np.int64)[encoded.indices.to_numpy()]
    order = np.argsort(bucket_indices, kind="stable")
    for row_indices in np.split(order, np.flatnonzero(np.diff(bucket_indices[order])) + 1):
        yield int(bucket_indices[row_indices[0]]), row_indices


def coalesce_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Concatenate consecutive batches into non-empty batches of about `_COALESCED_BATCH_BYTES`."""
    pending = []
    pending_bytes = 0
    for batch in filter(len, batches):
        pending.append(batch)
        pending_bytes += batch.nbytes
        if pending_bytes >= _COALESCED_BATCH_BYTES:
            yield pa.concat_batches(pending)
            pending = []
            pending_bytes = 0
    if pending:
        yield pa.concat_batches(pending)


def serialize_batch(batch: pa.RecordBatch) -> bytes:
    """Return `batch` as an Arrow IPC stream."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def encode_shards(position: int, shard_by_bucket: Mapping[int, EventShard | SampleShard]) -> pa.RecordBatch:
    """Return a batch of `SHARD_SCHEMA`. `position` orders these shards among the others of their buckets."""
    return pa.record_batch(
        {
            "bucket": pa.array(list(shard_by_bucket), pa.int64()),
            "position": np.full(len(shard_by_bucket), position, np.int64),
            "shard": pa.array(map(pickle.dumps, shard_by_bucket.values()), pa.binary()),
        }
    )


def iter_buckets(batches: Iterator[pa.RecordBatch]) -> Iterator[Bucket]:
    """Decode batches of `SHARD_SCHEMA`, which must be sorted by bucket and position."""
    rows = (row for batch in batches for row in zip(batch["bucket"].to_pylist(), batch["shard"], strict=True))
    for _, bucket_rows in groupby(rows, itemgetter(0)):
        bucket = Bucket()
        for _, pickled_shard in bucket_rows:
            bucket.add_shard(pickle.loads(pickled_shard.as_buffer()))
        yield bucket


def concatenate_sample_shards(shards: Sequence[SampleShard]) -> SampleShard:
    """Concatenate one or more shards of samples."""
    keys, positions, start_times, user_matrices = zip(*shards, strict=True)
    timestamp_kinds = {
        f"samples.as_of of shard {number}": shard_keys.timestamp_kind for number, shard_keys in enumerate(keys, 1)
    }
    merged_keys = SampleKeys(
        pa.concat_arrays([shard_keys.user_ids for shard_keys in keys]),
        None if keys[0].sample_ids is None else pa.concat_arrays([shard_keys.sample_ids for shard_keys in keys]),
        None if keys[0].as_of is None else np.concatenate([shard_keys.as_of for shard_keys in keys]),
        get_common_timestamp_kind(timestamp_kinds),
    )
    return SampleShard(
        keys=merged_keys,
        positions=np.concatenate(positions),
        start_times=None if start_times[0] is None else np.concatenate(start_times),
        user_matrices={
            role: np.concatenate([matrices[role] for matrices in user_matrices]) for role in user_matrices[0]
        },
    )
