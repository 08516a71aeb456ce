"""Reading of database tables, queries and Delta tables.

A table can change between two queries, or return its rows in another order. Each table is therefore fetched once per
loaded config into a temporary file, which serves all reads and provides the fingerprint for reusing an event store.
"""

import hashlib
import re
import tempfile
import weakref
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
lazy from deltalake.exceptions import DeltaError, DeltaProtocolError

from autorisk.config import FileConfig, SourceConfig
from autorisk.config.columns import normalize_column_name, normalize_column_names
from autorisk.errors import InputError, suggest_name
from autorisk.io.parsing.casting import simplify_type, strip_decimal_padding
from autorisk.io.readers.base import MAX_BATCH_ROWS, FormatReader
from autorisk.io.readers.connections import QueryExecutor, connect_database, import_driver, summarize_error
from autorisk.io.readers.discovery import FileFormat, detect_format, get_local_path

_MAX_EXACT_FLOAT_DIGITS = 15
_MAX_LISTED_TABLES = 30
_SQLITE_TABLES_QUERY = (
    "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite_%' ORDER BY 1"
)
_INFORMATION_SCHEMA_TABLES_QUERY = """
    SELECT CASE WHEN table_schema = current_schema() THEN '' ELSE table_schema || '.' END || table_name
    FROM information_schema.tables WHERE lower(table_schema) NOT IN ('information_schema', 'pg_catalog') ORDER BY 1"""
# The information schema lacks materialized views, and lists each partition beside the table that includes its rows.
_POSTGRES_TABLES_QUERY = """
    SELECT CASE WHEN nspname = current_schema() THEN '' ELSE nspname || '.' END || relname
    FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname <> 'information_schema' AND nspname !~ '^pg_'
        AND pg_class.oid NOT IN (SELECT inhrelid FROM pg_inherits) AND has_any_column_privilege(pg_class.oid, 'SELECT')
    ORDER BY 1"""
# Matches a comment, a separator, or else as `code` a quoted string, a quoted identifier or any other character.
_SQL_TOKEN = re.compile(r"""--[^\n]*|/\*.*?\*/|[;\s]|(?P<code>'[^']*'|"[^"]*"|\$(\w*)\$.*?\$\2\$|.)""", re.DOTALL)
# The operations of a Delta table that copy the remaining rows of a file to a new one.
_DELTA_REWRITE_OPERATIONS = ("DELETE", "UPDATE", "MERGE", "OPTIMIZE", "REORG")


class MaterializedQuery(FormatReader):
    """The rows of a table or query, stored in an anonymous temporary file, which a killed process cannot leave behind.

    Attributes:
        digest: The SHA-256 hex digest of the stored rows.
    """

    def __init__(self, name: str, columns: list[str], batches: Iterator[pa.RecordBatch], max_rows: int | None) -> None:
        """Consume `batches`.

        Args:
            name: The table's name in error messages.
            columns: All columns of the table, of which `batches` may have a subset. Empty to use those of `batches`.
            batches: The rows. Their types may differ between batches.
            max_rows: Stop after the batch that reaches this row count. None stores all rows.
        """
        self.name = name
        self.columns = columns
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets_and_sizes: list[tuple[int, int]] = []
        hasher = hashlib.sha256()
        row_count = 0
        for batch in batches:
            self.columns = self.columns or batch.schema.names
            for start in range(0, len(batch), MAX_BATCH_ROWS):
                buffer = _serialize_batch(batch.slice(start, MAX_BATCH_ROWS))
                self._offsets_and_sizes.append((self._file.tell(), buffer.size))
                self._file.write(buffer)
                hasher.update(buffer)
            row_count += len(batch)
            if max_rows and row_count >= max_rows:
                break
        self.digest = hasher.hexdigest()

    def iter_batches(self, column_indices: list[int]) -> Iterator[list[pa.Array]]:
        for offset, size in self._offsets_and_sizes:
            self._file.seek(offset)
            batch = pa.ipc.open_stream(self._file.read(size)).read_next_batch()
            yield [self._decode_column(batch, self.columns[index]) for index in column_indices]

    def _decode_column(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        """Return a column, and convert the PostgreSQL types that the ADBC driver leaves opaque."""
        if batch.schema.names.count(name) > 1:
            raise InputError(f"{self.name}: has several columns {name!r}; rename all but one with AS")
        values = batch[name]
        postgres_type = (batch.field(name).metadata or {}).get(b"POSTGRESQL:type")
        if not postgres_type:
            return values
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        if postgres_type == b"numeric":  # The driver returns strings, which may have more digits than a float.
            exceeds_float = pc.greater(pc.binary_length(values), _MAX_EXACT_FLOAT_DIGITS).true_count
            return strip_decimal_padding(values) if exceeds_float else values.cast(pa.float64())
        if postgres_type == b"uuid":
            return values.cast(pa.binary(16))
        # `money` is in the minor unit of a currency that only the server knows.
        item_type = values.type.value_type if pa.types.is_list(values.type) else values.type
        is_opaque = pa.types.is_binary(getattr(item_type, "storage_type", item_type))
        if postgres_type in (b"money", b"_money") or (is_opaque and postgres_type not in (b"citext", b"_citext")):
            hint = "cast it to text or numeric in a `query`"
            raise InputError(f"{self.name}: column {name!r} has the type {postgres_type.decode()}; {hint}")
        return values


def fetch_table(location: str, file_config: FileConfig, max_rows: int | None = None) -> MaterializedQuery:
    """Return the rows of the configured `table` or `query`, from the config's query cache if possible.

    Args:
        location: A database file or URL, or the directory of a Delta table.
        file_config: The table's config. Of a source's table, only the columns that the source uses are fetched.
        max_rows: Fetching may stop once it has this many rows. None fetches all rows.
    """
    cache_key = (location, file_config.table, file_config.query, max_rows)
    if cache_key not in file_config.query_cache:
        fetch = _fetch_delta_table if detect_format(location) == FileFormat.DELTA else _fetch_sql_table
        file_config.query_cache[cache_key] = fetch(location, file_config, max_rows)
    return file_config.query_cache[cache_key]


def list_database_tables(location: str) -> list[str]:
    """Return the names of a database's tables and views, qualified unless they are in the current schema."""
    with connect_database(location) as execute:
        return _query_table_names(location, execute)


def _fetch_sql_table(location: str, file_config: FileConfig, max_rows: int | None) -> MaterializedQuery:
    with connect_database(location) as execute:
        if file_config.query:
            return MaterializedQuery(f"{location}, its query", [], execute(_trim_query(file_config.query)), max_rows)
        is_sqlite = detect_format(location) == FileFormat.SQLITE
        table = _resolve_table_name(location, file_config.table, _query_table_names(location, execute), is_sqlite)
        identifiers = [table] if is_sqlite else table.split(".")  # SQLite has no schemas, so a dot is literal.
        quoted_table = ".".join(map(_quote_identifier, identifiers))
        # The result is consumed entirely before the cursor runs the next query.
        empty_batches = list(execute(f"SELECT * FROM {quoted_table} LIMIT 0"))
        columns = empty_batches[0].schema.names
        projection = ", ".join(map(_quote_identifier, _select_columns(columns, file_config)))
        limit_clause = f" LIMIT {max_rows}" if max_rows else ""
        batches = execute(f"SELECT {projection} FROM {quoted_table}{limit_clause}")
        return MaterializedQuery(f"{location}, table {table!r}", columns, batches, max_rows=None)


def _trim_query(query: str) -> str:
    """Remove trailing comments and semicolons, since the PostgreSQL driver wraps the query in parentheses."""
    return query[: max((token.end() for token in _SQL_TOKEN.finditer(query) if token["code"]), default=0)]


def _resolve_table_name(location: str, requested_name: str | None, table_names: list[str], must_be_listed: bool) -> str:
    """Return the database's spelling of `requested_name`, or the name of its only table if none is requested."""
    if not requested_name:
        if len(table_names) == 1:
            return table_names[0]
        listing = ", ".join(map(repr, table_names[:_MAX_LISTED_TABLES])) or "none"
        raise InputError(f"{location}: name one of its tables as `table`, or give a `query`; it has {listing}")
    matches = [name for name in table_names if normalize_column_name(name) == normalize_column_name(requested_name)]
    if matches:
        return requested_name if requested_name in matches else matches[0]
    if must_be_listed:
        raise InputError(f"{location}: has no table {requested_name!r}; {suggest_name(requested_name, table_names)}")
    return requested_name


def _fetch_delta_table(location: str, file_config: FileConfig, max_rows: int | None) -> MaterializedQuery:
    deltalake = import_driver("deltalake", location, "deltalake")
    if file_config.query:
        raise InputError(f"{location}: is a Delta table, which takes no `query`; select rows with `where`")
    try:
        table = deltalake.DeltaTable(get_local_path(location))
        columns = [field.name for field in table.schema().fields]
        batches = _iter_delta_batches(table, _select_columns(columns, file_config))
        rows = MaterializedQuery(location, columns, batches, max_rows)
        if isinstance(file_config, SourceConfig) and file_config.ordered and not file_config.time:
            _validate_delta_row_order(table, rows, file_config.user)
    except (DeltaError, pa.ArrowException, FileNotFoundError) as error:
        summary = summarize_error(error)
        is_unsupported = isinstance(error, DeltaProtocolError) or "feature" in summary.lower()
        hint = "export it as Parquet, or pass it as a Spark DataFrame" if is_unsupported else "copy it again"
        raise InputError(f"{location}: is not a readable Delta table ({summary}); {hint}") from None
    return rows


def _validate_delta_row_order(table: Any, rows: MaterializedQuery, user_column: str) -> None:
    """Raise `InputError` if the table's files were rewritten, and a user has several rows whose order that changes."""
    commits = takewhile(
        lambda commit: commit.get("operationParameters", {}).get("mode") != "Overwrite", table.history()
    )
    operations = [commit["operation"] for commit in commits if commit.get("operation") in _DELTA_REWRITE_OPERATIONS]
    user_name = normalize_column_name(user_column)
    user_indices = [index for index, name in enumerate(rows.columns) if normalize_column_name(name) == user_name]
    chunks = [arrays[0] for arrays in rows.iter_batches(user_indices)] if operations and user_indices else []
    if chunks and len(pc.unique(pa.chunked_array(chunks))) < sum(map(len, chunks)):
        raise InputError(
            f"{rows.name}: {operations[0]} has reordered the rows of this Delta table, and a source without `time` is "
            "in row order; set `time` to a time or a sequence number, or set `ordered: false`"
        )


def _iter_delta_batches(table: Any, columns: list[str]) -> Iterator[pa.RecordBatch]:
    """Yield the rows of a `DeltaTable`, in the write order of its files if they can be read directly."""
    try:
        dataset = table.to_pyarrow_dataset()
    except DeltaProtocolError:  # Only the library's own engine supports deletion vectors and column mapping.
        settings = {
            "datafusion.execution.target_partitions": "1",
            "datafusion.execution.batch_size": str(MAX_BATCH_ROWS),
        }
        reader = pa.RecordBatchReader.from_stream(table.scan(columns, session_config=settings))
        # The fields' metadata is in random order, which would change the digest.
        schema = pa.schema((field.name, simplify_type(field.type)) for field in reader.schema)
        yield from (batch.cast(schema) for batch in reader)
        return
    add_actions = pa.table(table.get_add_actions(flatten=True))
    filenames = [Path(unquote(path)).name for path in add_actions["path"].to_pylist()]
    modification_times = dict(zip(filenames, add_actions["modification_time"].to_pylist(), strict=True))
    fragments = list(dataset.get_fragments())[::-1]  # The log is replayed backwards, so this breaks ties by commit.
    for fragment in sorted(fragments, key=lambda fragment: modification_times[Path(fragment.path).name]):
        yield from fragment.to_batches(
            schema=dataset.schema, columns=columns, batch_size=MAX_BATCH_ROWS, batch_readahead=1
        )


def _select_columns(columns: list[str], file_config: FileConfig) -> list[str]:
    """Return the `columns` that a source uses, but at least one. Other tables are fetched with all columns."""
    if not isinstance(file_config, SourceConfig):
        return columns
    used_names = normalize_column_names(file_config.columns)
    return [name for name in columns if normalize_column_name(name) in used_names] or columns[:1]


def _query_table_names(location: str, execute: QueryExecutor) -> list[str]:
    if detect_format(location) == FileFormat.SQLITE:
        query = _SQLITE_TABLES_QUERY
    elif re.match(r"(?i)postgres(?:ql)?(?:\+\w+)?://", location):
        query = _POSTGRES_TABLES_QUERY
    else:
        query = _INFORMATION_SCHEMA_TABLES_QUERY
    return [name for batch in execute(query) for name in batch.column(0).to_pylist()]


def _serialize_batch(batch: pa.RecordBatch) -> pa.Buffer:
    """Serialize a batch as an IPC stream with its own schema, since SQLite's types can differ between batches."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
