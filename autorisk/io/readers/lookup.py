"""The lookup table of a `join`, which is left-joined to a source or to the samples."""

from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pandas as pd

from autorisk.config import JoinConfig
from autorisk.errors import InputError
from autorisk.io.parsing.casting import map_distinct, to_id
from autorisk.io.parsing.errors import ParseError, raise_if_invalid
from autorisk.io.parsing.nested import (
    flatten_lists,
    get_list_lengths,
    has_serialized_lists,
    is_list_array,
    parse_lists,
    replace_list_items,
)
from autorisk.io.readers.file_set import FileSetReader
from autorisk.io.readers.row_batch import RowBatch


class LookupTable:
    """A table with unique keys, whose columns are loaded into memory on first use.

    Attributes:
        key: The name of the join column.
        columns: All columns of the table.
    """

    def __init__(
        self, join_config: JoinConfig, config_key: str, expected_columns: list[str], temporary_directory: Path | None
    ) -> None:
        """Open the table. The arguments are those of `FileSetReader`, but `expected_columns` need not have the key."""
        self.key = join_config.key
        self._file_set = FileSetReader(join_config, config_key, [self.key, *expected_columns], temporary_directory)
        self.columns = self._file_set.columns
        self._loaded_columns: dict[str, pa.Array] = {}
        self._keys = pa.array([], pa.string())

    def has_column(self, name: str) -> bool:
        """Return whether the table has the column `name`, or one that it may be derived from."""
        return self._file_set.has_column(name)

    def load_columns(self, names: list[str]) -> None:
        """Load those of `names` that the table has. Joining them afterwards needs no file or temporary directory."""
        names = [name for name in names if self.has_column(name) and name not in self._loaded_columns]
        if not names:
            return
        key_chunks = [pa.array([], pa.string())]
        tables = []
        for batch in self._file_set.read([self.key, *names]):
            with batch.open_column(self.key) as values:
                key_chunks.append(to_id(values))
            tables.append(pa.table({name: batch.columns[name] for name in names}))
        self._keys = pa.concat_arrays(key_chunks)
        self._validate_unique_keys()
        if not tables:
            self._loaded_columns |= {name: pa.nulls(0) for name in names}
            return
        try:
            table = pa.concat_tables(tables, promote_options="permissive")
        except pa.ArrowException as error:
            raise InputError(
                f"{self._file_set.name}: its files differ in type ({error}); save it as one file"
            ) from None
        self._loaded_columns |= {name: table[name].combine_chunks() for name in names}

    def read_table(self, names: list[str]) -> pa.Table:
        """Return the keys, followed by those of `names` that the table has."""
        self.load_columns(names)
        columns = {name: self._loaded_columns[name] for name in names if name in self._loaded_columns}
        return pa.table({self.key: self._keys} | columns)

    def join_columns(self, batch: RowBatch, names: list[str]) -> pa.Array:
        """Add the columns `names` to `batch` in place. If its key column has lists, so do the added columns.

        Returns:
            For each key, or each item of a list of keys, its row index in this table, or null if it has no match.
        """
        self.load_columns(names)
        with batch.open_column(self.key) as values:
            has_lists = is_list_array(values) or has_serialized_lists(values, is_free_text=False)
            key_lists = parse_lists(values) if has_lists else None
        key_batch = batch
        if key_lists is not None:
            row_indices = np.repeat(batch.row_indices, get_list_lengths(key_lists))
            key_batch = RowBatch({self.key: flatten_lists(key_lists)}, batch.reader, row_indices)
        with key_batch.open_column(self.key) as keys:
            lookup_indices = map_distinct(self._find_rows, keys)
        for name in names:
            joined_values = self._loaded_columns[name].take(lookup_indices)
            batch.columns[name] = joined_values if key_lists is None else replace_list_items(key_lists, joined_values)
        return lookup_indices

    def _validate_unique_keys(self) -> None:
        first_indices = pc.index_in(self._keys, self._keys, skip_nulls=True)
        is_duplicate = pc.not_equal(first_indices, np.arange(len(first_indices)))
        try:
            raise_if_invalid(is_duplicate, self._keys, "more than once; a lookup table needs one row per key")
        except ParseError as error:
            location = f"{self._file_set.name}: row {error.row_index + 1}"
            raise InputError(f"{location}: column {self.key!r} {error.message}") from None

    def _find_rows(self, keys: pa.Array) -> pa.Array:
        key_index, row_indices = self._key_index_and_rows
        positions = key_index.get_indexer(_to_pandas_index(to_id(keys)))
        return row_indices.take(pa.array(positions, mask=positions < 0))

    @cached_property
    def _key_index_and_rows(self) -> tuple[pd.Index, pa.Array]:
        """A hash index of the non-null keys, and their rows. Arrow's `index_in` would rehash them for every batch."""
        return _to_pandas_index(self._keys.drop_null()), pc.indices_nonzero(self._keys.is_valid())


def _to_pandas_index(keys: pa.Array) -> pd.Index:
    return pd.Index(keys.to_numpy(zero_copy_only=False), dtype=object)
