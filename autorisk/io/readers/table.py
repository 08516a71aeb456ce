"""Reading of a source or the samples, with `join`, `skip` and `where` applied."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from autorisk.clock import AmbiguousTimePolicy
from autorisk.config import SourceConfig, TableConfig
from autorisk.errors import InputError
from autorisk.io.parsing.amounts import AmountParser
from autorisk.io.parsing.casting import match_values
from autorisk.io.parsing.extraction import extract_matches
from autorisk.io.parsing.nested import flatten_lists, has_serialized_lists, is_list_array, parse_lists
from autorisk.io.parsing.timestamps import TimestampParser
from autorisk.io.readers.discovery import FilePartition, list_partitions
from autorisk.io.readers.file_set import FileSetReader, validate_no_duplicate_files
from autorisk.io.readers.lookup import LookupTable
from autorisk.io.readers.row_batch import RowBatch
from autorisk.utils.temporary_directory import create_temporary_directory


class TableReader:
    """Reads a source or the samples.

    Attributes:
        name: The table's name in error messages.
        columns: The columns of the table and of its lookup table.
        unmatched_row_count: In the last completed `read`, the number of keys without a match in the lookup table.
        skipped_row_count: In the last completed `read`, the number of footer lines and rows that `skip` dropped.
    """

    def __init__(
        self,
        table_config: TableConfig,
        config_key: str,
        expected_columns: list[str],
        temporary_directory: Path | None,
        lookup: LookupTable | None = None,
    ) -> None:
        """Open the table.

        Args:
            table_config: The table's config.
            config_key: The table's dotted key in the config, for error messages.
            expected_columns: The columns that the config names, which identify the header.
            temporary_directory: The directory for decoded copies. Required for CSV, JSON and zip files.
            lookup: A preloaded table for `join`. It implies that only a subset of the rows is read, such as one
                request, so it is not an error if none of them matches.
        """
        self._table_config = table_config
        self._config_key = config_key
        self._requires_join_match = lookup is None
        join_config = table_config.join
        named_columns = [*expected_columns, *table_config.where, *table_config.skip]
        join_columns = [join_config.key] if join_config else []
        self._file_set = FileSetReader(
            table_config, config_key, [table_config.user, *named_columns, *join_columns], temporary_directory
        )
        if lookup is None and join_config:
            lookup = LookupTable(join_config, f"{config_key}.join", named_columns, temporary_directory)
        self._lookup = lookup
        self.name = self._file_set.name
        self.columns = list(dict.fromkeys(self._file_set.columns + (lookup.columns if lookup else [])))
        self.unmatched_row_count = 0
        self.skipped_row_count = 0

    def read(self, names: list[str]) -> Iterator[RowBatch]:
        """Yield non-empty batches of the rows that pass `skip` and `where`, with the user column and `names`."""
        config = self._table_config
        names = list(dict.fromkeys([config.user, *names, *config.where, *config.skip]))
        joined_names = [name for name in names if self._is_joined_column(name)]
        file_names = [name for name in names if name not in joined_names]
        lookup = self._lookup if joined_names else None
        if lookup and lookup.key not in file_names:
            file_names.append(lookup.key)
        matched_count = 0
        unmatched_count = 0
        skipped_count = 0
        for batch in self._file_set.read(file_names):
            if lookup:
                lookup_indices = lookup.join_columns(batch, joined_names)
                matched_count += len(lookup_indices) - lookup_indices.null_count
                unmatched_count += lookup_indices.null_count
            retained_batch = self._apply_skip(batch)
            skipped_count += batch.row_count - retained_batch.row_count
            retained_batch = self._apply_where(retained_batch)
            if retained_batch.row_count:
                yield retained_batch
        self.unmatched_row_count = unmatched_count
        self.skipped_row_count = skipped_count + self._file_set.footer_line_count
        if lookup and self._requires_join_match and unmatched_count and not matched_count:
            raise InputError(
                f"{self._config_key}.join: no row of {self.name} finds its {lookup.key!r} there; check `key`"
            )

    def create_amount_parser(self, column: str, pattern: str | None = None) -> AmountParser:
        """Create the parser for a column of amounts, with the table's `decimal` and a field's `extract` `pattern`."""
        return AmountParser(partial(self._scan_column, column, pattern, is_amount=True), self._table_config.decimal)

    def create_timestamp_parser(
        self, column: str, ambiguous: AmbiguousTimePolicy, pattern: str | None = None
    ) -> TimestampParser:
        """Create the parser for a column of times, with the table's `time_format` and `timezone` settings.

        To prevent leakage, `ambiguous` is "latest" for event times and "earliest" for cut-offs. `pattern` is a field's
        `extract` setting.
        """
        config = self._table_config
        return TimestampParser(
            partial(self._scan_column, column, pattern), config.time_format, config.timezone, ambiguous
        )

    def _is_joined_column(self, name: str) -> bool:
        return self._lookup is not None and not self._file_set.has_column(name) and self._lookup.has_column(name)

    def _apply_skip(self, batch: RowBatch) -> RowBatch:
        for name, skipped_values in self._table_config.skip.items():
            with batch.open_column(name) as values:
                skip_mask = match_values(values, skipped_values)
            if skip_mask.any():
                batch = batch.take(np.flatnonzero(~skip_mask))
        return batch

    def _apply_where(self, batch: RowBatch) -> RowBatch:
        for name, allowed_values in self._table_config.where.items():
            with batch.open_column(name) as values:
                keep_mask = match_values(values, allowed_values)
            batch = batch.take(np.flatnonzero(keep_mask))
        return batch

    def _scan_column(self, name: str, pattern: str | None, is_amount: bool = False) -> Iterator[pa.Array]:
        """Yield one column from its start, with lists flattened and `pattern` extracted, for format inference."""
        for batch in self.read([name]):
            with batch.open_column(name) as values:
                has_lists = is_list_array(values) or has_serialized_lists(values, is_free_text=bool(pattern))
                items = flatten_lists(parse_lists(values)) if has_lists else values
                yield extract_matches(items, pattern, is_amount)


def list_source_partitions(source: SourceConfig) -> list[FilePartition]:
    """Return a source's partitions, checked for duplicate files, which readers of single partitions cannot detect."""
    partitions = list_partitions(source.path)
    with create_temporary_directory() as temporary_directory:
        validate_no_duplicate_files(source, "the source", partitions, source.columns, temporary_directory)
    return partitions
