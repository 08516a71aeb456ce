"""DuckDB connections with common resource limits. User-supplied names and values are passed as parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

_MEMORY_LIMIT = "1500MB"
_MAX_THREADS = 4  # Each thread allocates buffers for the maximum line size, and all must fit in the memory limit.


@contextmanager
def connect_duckdb(
    temporary_directory: Path | None = None, database_path: Path | None = None
) -> Iterator[duckdb.DuckDBPyConnection]:
    """Open a DuckDB connection.

    Args:
        temporary_directory: Where data beyond the memory limit is spilled. None disables spilling.
        database_path: A database file to open read-only. None opens an empty in-memory database.
    """
    settings: dict[str, Any] = {
        "memory_limit": _MEMORY_LIMIT,
        "temp_directory": str(temporary_directory / "spill") if temporary_directory else "",
        "autoinstall_known_extensions": False,
        "threads": min(pa.cpu_count(), _MAX_THREADS),
    }
    # A cursor has no progress bar. Disabling that of the connection raises in a notebook without ipywidgets.
    with (
        duckdb.connect(database_path or ":memory:", read_only=bool(database_path), config=settings) as connection,
        connection.cursor() as cursor,
    ):
        yield cursor


def query_array(query: str, values: pa.Array, parameters: dict[str, Any] | None = None) -> pa.Array:
    """Run `query` with `values` as the column `value` of the table `input`, and return the first result column."""
    with connect_duckdb() as connection:
        connection.register("input", pa.table({"value": values}))
        return connection.sql(query, params=parameters).to_arrow_table().column(0).combine_chunks()
