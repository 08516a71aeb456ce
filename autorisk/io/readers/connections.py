"""Read-only connections to SQLite, DuckDB and ADBC databases, behind one query interface."""

import os
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from urllib.parse import quote

import duckdb
import pyarrow as pa

from autorisk.errors import InputError
from autorisk.io.readers.base import MAX_BATCH_ROWS
from autorisk.io.readers.discovery import FileFormat, detect_format, get_local_path
from autorisk.io.readers.python_values import to_arrow_array
from autorisk.io.sql import connect_duckdb

# Runs a query. The first batch is empty, and provides the column names even if the result has no rows.
type QueryExecutor = Callable[[str], Iterator[pa.RecordBatch]]

_ENVIRONMENT_VARIABLE = re.compile(r"\$\{(\w+)\}")
# The databases whose ADBC driver is published as `adbc-driver-NAME`. No other name is suggested for installation.
_PUBLISHED_DRIVERS = ("postgresql", "snowflake", "bigquery", "flightsql")
_SQLITE_BATCH_SIZE = 2**16  # Smaller than other batches, because the rows are Python objects.
_MAX_ERROR_CHARACTERS = 400
# They last for one transaction, because a pooler such as PgBouncer passes the session on to other clients.
_POSTGRES_SETUP_STATEMENTS = [
    "SET TRANSACTION READ ONLY",
    # These two make an unchanged table return its rows in the same order each time.
    "SET LOCAL synchronize_seqscans = off",
    "SET LOCAL max_parallel_workers_per_gather = 0",
]


@contextmanager
def connect_database(location: str) -> Iterator[QueryExecutor]:
    """Connect to a database file or URL. Driver errors in the context become `InputError`, with secrets redacted."""
    connect = {
        FileFormat.SQLITE: _connect_sqlite,
        FileFormat.DUCKDB: _connect_duckdb_file,
        FileFormat.DATABASE_SERVER: _connect_server,
    }[detect_format(location)]
    try:
        with connect(location) as execute:
            yield execute
    except (sqlite3.Error, duckdb.Error, pa.ArrowException) as error:
        raise _convert_database_error(location, error) from None


def import_driver(module_name: str, location: str, package_name: str) -> ModuleType:
    """Import the optional module that reads `location`, or raise `InputError` with the package to install."""
    try:
        return import_module(module_name)
    except ImportError:
        raise InputError(f"{location}: needs a library that is not installed; pip install {package_name}") from None


def summarize_error(error: Exception) -> str:
    """Return the first line of an error's message."""
    return str(error).strip().partition("\n")[0]


@contextmanager
def _connect_sqlite(path: str) -> Iterator[QueryExecutor]:
    """Connect with `sqlite3`. The ADBC driver infers types from the first rows, and fails on mixed-type columns."""

    def execute(query: str) -> Iterator[pa.RecordBatch]:
        cursor = connection.execute(query)
        names = [column[0] for column in cursor.description or ()]
        yield pa.record_batch([pa.nulls(0)] * len(names), names)
        while rows := cursor.fetchmany(_SQLITE_BATCH_SIZE):
            yield pa.record_batch([to_arrow_array(values) for values in zip(*rows, strict=True)], names)

    with closing(sqlite3.connect(f"{get_local_path(path).absolute().as_uri()}?mode=ro", uri=True)) as connection:
        yield execute


@contextmanager
def _connect_duckdb_file(path: str) -> Iterator[QueryExecutor]:
    with connect_duckdb(database_path=get_local_path(path)) as connection:
        connection.execute("SET TimeZone = 'UTC'")  # Results must not depend on the system's time zone.
        yield lambda query: _prepend_empty_batch(connection.sql(query).to_arrow_reader(MAX_BATCH_ROWS))


@contextmanager
def _connect_server(url: str) -> Iterator[QueryExecutor]:
    """Connect with the ADBC driver that the URL's scheme names."""
    scheme, _, address = url.partition("://")
    driver = scheme.lower().partition("+")[0]
    if driver == "postgres":
        driver = "postgresql"
    is_installed = driver not in ("sqlite", "duckdb", "manager") and find_spec(f"adbc_driver_{driver}")
    if not is_installed and driver not in _PUBLISHED_DRIVERS:
        raise InputError(
            f"path: {scheme}:// is not supported; give a local path, an s3:// or gs:// URL, or the URL of a database "
            "whose ADBC driver is installed"
        )
    dbapi = import_driver(f"adbc_driver_{driver}.dbapi", url, f"adbc-driver-{driver}")
    for name in _ENVIRONMENT_VARIABLE.findall(url):
        if name not in os.environ:
            raise InputError(f"{url}: needs the environment variable {name}; set it")
    address = _ENVIRONMENT_VARIABLE.sub(lambda match: quote(os.environ[match[1]], safe=""), address)

    def execute(query: str) -> Iterator[pa.RecordBatch]:
        cursor.execute(query)
        return _prepend_empty_batch(cursor.fetch_record_batch())

    try:
        with (
            dbapi.connect(f"{driver}://{address}", autocommit=driver != "postgresql") as connection,
            connection.cursor() as cursor,
        ):
            if driver == "postgresql":
                for statement in _POSTGRES_SETUP_STATEMENTS:
                    cursor.execute(statement)
            yield execute
    except (dbapi.Error, OSError) as error:
        if getattr(error, "errno", None):  # A system error, such as a full disk, is not an error of the database.
            raise
        raise _convert_database_error(url, error) from None


def _convert_database_error(location: str, error: Exception) -> InputError:
    """Convert a driver error, and replace the value of each credential variable in it with `${NAME}`."""
    message = summarize_error(error)
    for name in [*_ENVIRONMENT_VARIABLE.findall(location), "PGPASSWORD"]:
        if secret := os.environ.get(name):
            placeholder = f"${{{name}}}"
            message = message.replace(quote(secret, safe=""), placeholder).replace(secret, placeholder)
    return InputError(
        f"{location}: database error: {message[:_MAX_ERROR_CHARACTERS]}; check `path`, and `table` or `query`"
    )


def _prepend_empty_batch(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    yield pa.record_batch([pa.nulls(0)] * len(reader.schema), reader.schema.names)
    yield from reader
