"""Expansion of rows with list columns into one event per list item, like `explode` in pandas and Spark."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.config import SourceConfig
from autorisk.errors import InputError
from autorisk.io.parsing.arrays import is_string_array, to_numpy_mask
from autorisk.io.parsing.errors import ParseError
from autorisk.io.parsing.nested import flatten_lists, get_list_lengths, has_serialized_lists, is_list_array, parse_lists
from autorisk.io.readers.base import MAX_BATCH_ROWS
from autorisk.io.readers.row_batch import RowBatch

_MAX_LIST_ITEMS = 10_000_000
_MAX_EXPLODED_STRING_BYTES = 2**31 - 1  # Arrow's `string` type has 32-bit offsets.


class ExplodedBatch(NamedTuple):
    """Rows of a source, and the events that they expand to. Without exploded columns, `events` is `rows`."""

    rows: RowBatch
    events: RowBatch
    parent_indices: np.ndarray  # For each event, its index in `rows`.
    is_placeholder: np.ndarray  # For each event, whether it only represents an empty list.
    exploded_columns: list[str]


class ListExploder:
    """Detects the list columns of one source, and explodes those whose items are separate events.

    Attributes:
        list_columns: The columns that have had lists so far.
        default_list_columns: The columns that had lists in training, or None if this is the training data.
    """

    def __init__(
        self,
        source: SourceConfig,
        config_key: str,
        columns: list[str],
        text_columns: set[str],
        category_columns: set[str],
        number_columns: set[str],
    ) -> None:
        """Initialize the exploder.

        Args:
            source: The source's config.
            config_key: The source's dotted key in the config, for error messages.
            columns: All input columns that events are built from.
            text_columns: Those of `columns` that are read as text.
            category_columns: Those that are read as categories.
            number_columns: Those that are read as numbers.
        """
        self._source = source
        self._config_key = config_key
        self._columns = columns
        self._text_columns = text_columns
        self._joinable_columns = text_columns | category_columns  # Their lists can be joined into one string.
        self._number_columns = number_columns
        self._time_columns = {column for column in (source.time, source.known_at) if column}
        self._field_columns = {column for spec in source.fields.values() for column in spec.columns}
        self._scalar_columns: set[str] = set()
        self.list_columns: set[str] = set()
        self.default_list_columns: set[str] | None = None

    def explode(self, batch: RowBatch) -> Iterator[ExplodedBatch]:
        """Yield the events of `batch`, in chunks of about `MAX_BATCH_ROWS` events. A row is never split."""
        self._parse_list_columns(batch)
        exploded_columns = self._select_exploded_columns()
        if not exploded_columns:
            yield ExplodedBatch(batch, batch, np.arange(batch.row_count), np.zeros(batch.row_count, bool), [])
            return
        lengths = get_list_lengths(batch.columns[exploded_columns[0]]).to_numpy()
        chunk_starts = 1 + np.flatnonzero(np.diff(lengths.cumsum(dtype=np.int64) // MAX_BATCH_ROWS))
        for start, stop in pairwise([0, *chunk_starts, batch.row_count]):
            yield self._explode_rows(batch.slice_rows(slice(start, stop)), exploded_columns)

    def _parse_list_columns(self, batch: RowBatch) -> None:
        """Update the sets of list and scalar columns, and parse the serialized lists of `batch` in place."""
        for name in self._columns:
            with batch.open_column(name) as values:
                if self._has_lists(name, values):
                    self.list_columns.add(name)
                if name in self.list_columns:
                    batch.columns[name] = parse_lists(values)
                elif values.null_count < len(values):
                    self._scalar_columns.add(name)

    def _has_lists(self, name: str, values: pa.Array) -> bool:
        if is_list_array(values):
            return True
        had_lists = name in (self.default_list_columns or ())
        if values.null_count == len(values):
            return had_lists
        if name in self._scalar_columns:
            return False
        source = self._source
        has_event_rows = source.time and source.ordered and not source.snapshot and source.time not in self.list_columns
        if (
            self.default_list_columns is not None
            and not had_lists
            and has_event_rows
            and name in self._joinable_columns
        ):
            return False  # A text such as "[1]" is text whether or not the other rows look like lists.
        return has_serialized_lists(values, name in self._text_columns)

    def _select_exploded_columns(self) -> list[str]:
        """Return the list columns whose items are events. Each list of the other columns is joined into one value."""
        if not self.list_columns:
            return []
        if self._source.snapshot and self._time_columns & self.list_columns:
            raise InputError(f"{self._config_key}: a snapshot has one time, and its column holds lists; name another")
        joined_columns = self._select_default_joined_columns()
        token_list_settings = {spec.column: spec.token_list for spec in self._source.fields.values()}
        for name, is_token_list in token_list_settings.items():
            if is_token_list and name in self._joinable_columns:
                joined_columns.add(name)
            elif is_token_list is False:
                joined_columns.discard(name)
        return [name for name in self._columns if name in self.list_columns and name not in joined_columns]

    def _select_default_joined_columns(self) -> set[str]:
        """Return the columns whose lists belong to one event, unless `token_list` is set."""
        source = self._source
        if source.snapshot or not source.ordered:
            return set()
        has_scalar_number = bool(self._number_columns - self.list_columns)
        if source.time and has_scalar_number and self.list_columns <= self._joinable_columns:
            # Exploding the levels of a hierarchical category would count the row's amount once per level.
            return set(self._joinable_columns)
        has_scalar_column = not self.list_columns.issuperset(self._columns)
        if has_scalar_column and self.list_columns <= self._text_columns:
            return set(self._text_columns)
        return set()

    def _explode_rows(self, rows: RowBatch, exploded_columns: list[str]) -> ExplodedBatch:
        lengths = get_list_lengths(rows.columns[exploded_columns[0]]).to_numpy()
        _validate_equal_lengths(rows, exploded_columns, lengths)
        self._validate_exploded_size(rows, exploded_columns, lengths)
        parent_indices = np.repeat(np.arange(len(lengths)), np.maximum(lengths, 1))
        is_placeholder = lengths[parent_indices] == 0
        item_indices = pa.array(np.cumsum(~is_placeholder) - 1, mask=is_placeholder)
        columns = {
            name: flatten_lists(values).take(item_indices) if name in exploded_columns else values.take(parent_indices)
            for name, values in rows.columns.items()
            if name in self._columns
        }
        if not self._source.snapshot and self._time_columns.isdisjoint(exploded_columns):
            # A row with an empty list is still an event if another field has a value.
            for name in self._field_columns.difference(exploded_columns):
                is_placeholder = is_placeholder & to_numpy_mask(columns[name].is_null())
        events = RowBatch(columns, rows.reader, rows.row_indices[parent_indices])
        return ExplodedBatch(rows, events, parent_indices, is_placeholder, exploded_columns)

    def _validate_exploded_size(self, rows: RowBatch, exploded_columns: list[str], lengths: np.ndarray) -> None:
        with rows.open_column(exploded_columns[0]):
            if lengths.max() > _MAX_LIST_ITEMS:
                raise ParseError(int(lengths.argmax()), f"has over {_MAX_LIST_ITEMS:,} items; give it as several rows")
        for name in {self._source.user, *self._columns}.difference(exploded_columns):
            with rows.open_column(name) as values:
                if not is_string_array(values):
                    continue
                exploded_bytes = pc.binary_length(values).fill_null(0).to_numpy() * lengths.astype(np.int64)
                if exploded_bytes.sum() > _MAX_EXPLODED_STRING_BYTES:
                    message = "is too long to repeat for each list item; shorten it"
                    raise ParseError(int(exploded_bytes.argmax()), message)


def _validate_equal_lengths(rows: RowBatch, list_columns: list[str], expected_lengths: np.ndarray) -> None:
    """Raise unless each row's lists have `expected_lengths`, which are those of the first of `list_columns`."""
    first_column, *other_columns = list_columns
    for name in other_columns:
        with rows.open_column(name) as values:
            lengths = get_list_lengths(values).to_numpy()
            is_different = lengths != expected_lengths
            if is_different.any():
                index = int(is_different.argmax())
                raise ParseError(
                    index,
                    f"has {lengths[index]} items and {first_column!r} has {expected_lengths[index]}; make them equal",
                )
