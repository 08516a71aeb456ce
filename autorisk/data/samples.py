"""The keys of the samples: user id, cutoff time, split, weight and group."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from autorisk.clock import MAX_TIMESTAMP, MICROSECONDS_PER_SECOND, TimePrecision
from autorisk.config import Config, SamplesConfig
from autorisk.config.columns import normalize_column_name
from autorisk.errors import InputError
from autorisk.io.parsing.arrays import to_numpy_mask
from autorisk.io.parsing.casting import normalize_array, to_id, to_lowercase_category
from autorisk.io.parsing.errors import ParseError, raise_if_invalid
from autorisk.io.parsing.timestamps import TimestampKind, TimestampParser
from autorisk.io.readers.row_batch import RowBatch
from autorisk.io.readers.table import TableReader
from autorisk.utils.temporary_directory import create_temporary_directory

type TimestampKinds = dict[str, TimestampKind | None]
"""The kind of each time column, by config key. It is None for a column without values."""

TRUE_STRINGS = ("1", "true", "yes", "y", "t")
FALSE_STRINGS = ("0", "false", "no", "n", "f")


@dataclass
class SampleKeys:
    """The identifying columns of the samples. Every array has shape [sample_count].

    Attributes:
        user_ids: The user of each sample.
        sample_ids: The column `samples.id`, which outputs repeat.
        as_of: Cutoff times in microseconds since 1970.
        timestamp_kind: The kind of `as_of`.
        split_mask: True where `split.column` holds the sample out.
        weights: Sample weights. NaN where the value is missing, as it may be for a new applicant.
        groups: Ids of the groups whose samples must stay in one fold.
    """

    user_ids: pa.Array
    sample_ids: pa.Array | None = None
    as_of: np.ndarray | None = None
    timestamp_kind: TimestampKind | None = None
    split_mask: np.ndarray | None = None
    weights: np.ndarray | None = None
    groups: pa.Array | None = None

    def __len__(self) -> int:
        return len(self.user_ids)

    @property
    def cutoff_times(self) -> np.ndarray:
        """Each sample's `as_of`, or `MAX_TIMESTAMP` if the samples have none."""
        return np.full(len(self), MAX_TIMESTAMP) if self.as_of is None else self.as_of

    def select(self, rows: slice | np.ndarray) -> SampleKeys:
        """Return the samples in a slice, or at an array of indices."""

        def select_column(column: Any) -> Any:
            if column is None:
                return None
            if isinstance(rows, slice) or isinstance(column, np.ndarray):
                return column[rows]
            return column.take(rows)

        return SampleKeys(
            user_ids=select_column(self.user_ids),
            sample_ids=select_column(self.sample_ids),
            as_of=select_column(self.as_of),
            timestamp_kind=self.timestamp_kind,
            split_mask=select_column(self.split_mask),
            weights=select_column(self.weights),
            groups=select_column(self.groups),
        )

    def get_held_out_mask(self, oot_start: int | None) -> np.ndarray:
        """Return True for the samples of the out-of-time period, or else for those that `split.column` marks."""
        if oot_start is not None and self.as_of is not None:
            return self.as_of >= oot_start
        return np.zeros(len(self), bool) if self.split_mask is None else self.split_mask

    def get_weights(self, required_mask: np.ndarray) -> np.ndarray:
        """Return the sample weights, with 1 for a missing one. Raise if one is missing where `required_mask` is set."""
        if self.weights is None:
            return np.ones(len(self))
        missing_mask = required_mask & np.isnan(self.weights)
        if missing_mask.any():
            user_id = self.user_ids[int(missing_mask.argmax())].as_py()
            raise InputError(f"samples.weight: is empty for a labelled sample of user {user_id!r}; fill it in")
        return np.nan_to_num(self.weights, nan=1.0)

    def factorize_users(self) -> np.ndarray:
        """Return an integer code for each sample's user, numbered in order of first appearance."""
        return self.user_ids.dictionary_encode().indices.to_numpy().astype(np.int64)

    def compute_clusters(self) -> np.ndarray:
        """Return each sample's cluster id: its connected component in the bipartite graph of users and groups."""
        user_nodes = self.factorize_users()
        if self.groups is None:
            return user_nodes
        has_group = to_numpy_mask(self.groups.is_valid())
        group_nodes = len(self) + self.groups.drop_null().dictionary_encode().indices.to_numpy()
        node_count = 2 * len(self)
        edges = (user_nodes[has_group], group_nodes)
        adjacency = coo_array((np.ones(len(group_nodes), bool), edges), shape=(node_count, node_count))
        _, components = connected_components(adjacency, directed=False)
        return components[user_nodes].astype(np.int64)

    def get_key_columns(self) -> dict[str, pa.Array]:
        """Return the columns that every output table starts with: `user`, and `id` and `as_of` if present."""
        columns = {"user": self.user_ids.cast(pa.string())}
        if self.sample_ids is not None:
            columns["id"] = self.sample_ids
        if self.as_of is None:
            return columns
        if self.timestamp_kind == TimestampKind.COUNTER:
            columns["as_of"] = pa.array(self.as_of / MICROSECONDS_PER_SECOND)
        else:
            timezone = "UTC" if self.timestamp_kind == TimestampKind.ZONED else None
            columns["as_of"] = pa.array(self.as_of, pa.timestamp("us", timezone))
        return columns


@contextmanager
def open_sample_table(samples: SamplesConfig, column_names: list[str]) -> Iterator[TableReader]:
    """Open the sample table. Its header row is detected by the user column and `column_names`."""
    needs_disk = isinstance(samples.path, str) or samples.join
    with create_temporary_directory() if needs_disk else nullcontext() as temporary_directory:
        yield TableReader(samples, "samples", [samples.user, *column_names], temporary_directory)


def has_column(table: TableReader, name: str) -> bool:
    """Return whether the table or its lookup table has the column `name`."""
    return normalize_column_name(name) in map(normalize_column_name, table.columns)


def iter_sample_rows(table: TableReader, samples: SamplesConfig, column_names: list[str]) -> Iterator[RowBatch]:
    """Yield batches of the named columns. The rows are the same for any `column_names`, and each has a user id."""
    hint = f'fill it in, or drop such rows with `skip: {{{samples.user}: ""}}`'
    for batch in table.read(column_names):
        with batch.open_column(samples.user) as values:
            raise_if_invalid(values.is_null(), values, f"; every sample needs its user, so {hint}")
        yield batch


def read_samples(
    samples: SamplesConfig, split_column: str | None = None, required_columns: tuple[str, ...] = ()
) -> SampleKeys:
    """Read the keys of the sample table.

    The weight and group columns are optional, because a table of new applicants needs neither.

    Args:
        samples: The config's `samples`.
        split_column: The Boolean column that marks held-out samples.
        required_columns: Further columns that the table must have. They are not returned.
    """
    column_names = [name for name in (samples.user, samples.id, samples.as_of, split_column, *required_columns) if name]
    chunks: dict[str, list[Any]] = defaultdict(list)
    with open_sample_table(samples, column_names) as table:
        weight_column = samples.weight if samples.weight and has_column(table, samples.weight) else None
        group_column = samples.group if samples.group and has_column(table, samples.group) else None
        cutoff_parser = table.create_timestamp_parser(str(samples.as_of), "earliest")
        weight_parser = table.create_amount_parser(str(weight_column))
        parsers: dict[str, tuple[str | None, Callable[[pa.Array], Any]]] = {
            "user_ids": (samples.user, to_id),
            "sample_ids": (samples.id, to_id),
            "as_of": (samples.as_of, lambda values: _parse_cutoff_times(values, cutoff_parser)),
            "split_mask": (split_column, _parse_split_mask),
            "groups": (group_column, to_id),
        }
        for batch in iter_sample_rows(table, samples, [*column_names, *filter(None, [weight_column, group_column])]):
            for attribute, (column_name, parse) in parsers.items():
                if column_name:
                    with batch.open_column(column_name) as values:
                        chunks[attribute].append(parse(values))
            if weight_column:
                with batch.open_column(weight_column) as values:
                    weights = weight_parser.parse(values, batch.reader.point_is_decimal).to_numpy(zero_copy_only=False)
                    raise_if_invalid(weights <= 0, values, "and a weight must be above 0; correct it or remove the row")
                    chunks["weights"].append(weights)
    if not chunks:
        condition = " that match `where`" if samples.where else ""
        raise InputError(f"{table.name}: has no rows{condition}; provide at least one sample")

    user_ids = pa.chunked_array(chunks.pop("user_ids")).cast(pa.large_string()).combine_chunks()
    columns = {
        attribute: np.concatenate(arrays) if isinstance(arrays[0], np.ndarray) else pa.concat_arrays(arrays)
        for attribute, arrays in chunks.items()
    }
    return SampleKeys(user_ids, timestamp_kind=cutoff_parser.timestamp_kind, **columns)


def _parse_cutoff_times(values: pa.Array, parser: TimestampParser) -> np.ndarray:
    timestamps = parser.parse(values)["instant"]
    raise_if_invalid(timestamps.is_null(), values, "; every sample needs its cut-off, so fill it in or remove the row")
    return timestamps.to_numpy()


def _parse_split_mask(values: pa.Array) -> np.ndarray:
    strings = to_lowercase_category(values)
    is_boolean = pc.is_in(strings, pa.array(TRUE_STRINGS + FALSE_STRINGS))
    raise_if_invalid(pc.invert(is_boolean), values, "; write 1 or true for a held-out row, else 0 or false")
    return to_numpy_mask(pc.is_in(strings, pa.array(TRUE_STRINGS)))


def get_common_timestamp_kind(timestamp_kinds: TimestampKinds) -> TimestampKind | None:
    """Return the kind that all time columns share, or None if none has values. Raise `InputError` if they differ."""
    key_by_kind = {kind: config_key for config_key, kind in timestamp_kinds.items() if kind}
    if len(key_by_kind) <= 1:
        return next(iter(key_by_kind), None)
    if TimestampKind.COUNTER in key_by_kind:
        date_key = next(config_key for kind, config_key in key_by_kind.items() if kind != TimestampKind.COUNTER)
        raise InputError(
            f"{key_by_kind[TimestampKind.COUNTER]}: holds small numbers while {date_key} holds dates; "
            "set `time_format`, such as '%y%m%d' or epoch_s"
        )
    naive_key = key_by_kind[TimestampKind.NAIVE]
    table_key = naive_key.rpartition(".")[0]
    raise InputError(
        f"{naive_key}: has times without a zone while {key_by_kind[TimestampKind.ZONED]} has zoned or epoch times; "
        f"set `timezone` under {table_key}, such as UTC or Europe/Prague"
    )


def get_local_timezone(config: Config) -> str | None:
    """Return the time zone in which days and months start: that of the samples, or else the first of a source."""
    tables = [config.samples, *config.sources.values()]
    return next((table.timezone for table in tables if table and table.timezone), None)


def parse_timestamp(
    value: str | date | float, config_key: str, config: Config, timestamp_kind: TimestampKind | None
) -> int:
    """Parse one date or time from the config or the command line.

    Args:
        value: The date or time. Without a UTC offset, it is in the config's `timezone`.
        config_key: The name of the setting, for error messages.
        config: The config whose time zone applies.
        timestamp_kind: The kind of the event times, with which the result must be comparable.

    Returns:
        Microseconds since 1970.
    """
    expects_counter = timestamp_kind == TimestampKind.COUNTER
    time_format = "counter" if expects_counter else None
    parser = TimestampParser(lambda: iter(()), time_format, get_local_timezone(config), "earliest")
    try:
        [parsed] = parser.parse(normalize_array(pa.array([str(value)]))).to_pylist()
    except ParseError:
        parsed = {"instant": None}

    is_counter = parser.timestamp_kind == TimestampKind.COUNTER
    if parsed["instant"] is None or (timestamp_kind and is_counter != expects_counter):
        expected = "a number, like the event times" if expects_counter else "a date such as 2024-07-01"
        raise InputError(f"{config_key}: found {str(value)!r}; write {expected}")
    if parser.timestamp_kind == TimestampKind.ZONED and timestamp_kind == TimestampKind.NAIVE:
        raise InputError(
            f"{config_key}: {value} has a zone and the events have none; remove it, or set `timezone` on the tables"
        )
    lacks_zone = parser.timestamp_kind == TimestampKind.NAIVE and timestamp_kind == TimestampKind.ZONED
    if lacks_zone and parsed["precision"] == TimePrecision.EXACT:
        raise InputError(
            f"{config_key}: {value} has no zone and the events have one; add its offset, such as +08:00 or Z"
        )
    return parsed["instant"]
