"""The lookup tables that are saved with a model: `lookup.{source_index}.parquet`, whose first column is the key."""

from pathlib import Path

import pyarrow as pa
lazy import pyarrow.parquet as pq

from autorisk.config import Config, JoinConfig
from autorisk.errors import InputError
from autorisk.io.readers.lookup import LookupTable
from autorisk.utils.temporary_directory import create_temporary_directory


def save_public_lookups(config: Config, directory: Path) -> None:
    """Write the key and the used columns of each source's lookup table that has `public: true`."""
    for source_index, (name, source) in enumerate(config.sources.items()):
        if not (source.join and source.join.public):
            continue
        columns = [column for column in source.columns if column not in (source.join.key, source.user)]
        with create_temporary_directory() as temporary_directory:
            lookup_table = LookupTable(source.join, f"sources.{name}.join", columns, temporary_directory)
            pq.write_table(lookup_table.read_table(columns), _get_lookup_path(directory, source_index))


def load_stored_join(directory: Path, source_index: int) -> JoinConfig | None:
    """Return the `join` of a source's saved lookup table, or None if the model directory has none."""
    path = _get_lookup_path(directory, source_index)
    if not path.is_file():
        return None
    try:
        key = pq.read_schema(path).names[0]
    except pa.ArrowException, IndexError:
        raise InputError(f"{path}: is not a valid lookup table; copy the model directory again") from None
    return JoinConfig.parse({"path": str(path.absolute()), "key": key, "public": True})


def _get_lookup_path(directory: Path, source_index: int) -> Path:
    return directory / f"lookup.{source_index}.parquet"
