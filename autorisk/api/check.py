"""`autorisk check`: read all the data of a config, and summarise or list it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autorisk.api.validate_config import validate_config
from autorisk.config import Config, ConfigLike, load_config
from autorisk.utils.temporary_directory import create_temporary_directory

# Lazy, so that an error in the config is reported without waiting for the numerical libraries.
lazy from autorisk.api.data_summary import DataSummary
lazy from autorisk.api.inspect_data import iter_event_records, iter_sample_records
lazy from autorisk.api.summarize_data import summarize_data


def check(config: ConfigLike, overrides: Sequence[str] = ()) -> DataSummary:
    """Read and validate the events, labels and features, and summarise them. No file is left behind.

    Args:
        config: A YAML file, or a dict of the same structure in which a `path` may be a pandas or Arrow table.
        overrides: Changes to the config, such as `sources.sms.path=new.csv`.
    """
    with _open_config(config, overrides) as (loaded_config, temporary_directory):
        return summarize_data(loaded_config, temporary_directory)


def read_events(config: ConfigLike, overrides: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """Yield the parsed events, ordered by source, user and time. The arguments are as for `check`.

    Each has `source`, `user`, `time` (ISO 8601, UTC), `known_at` if the source declares it, and `fields`.
    """
    with _open_config(config, overrides) as (loaded_config, temporary_directory):
        yield from iter_event_records(loaded_config, temporary_directory)


def read_samples(config: ConfigLike, overrides: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """Yield the parsed samples. The arguments are as for `check`.

    Each has `user`, `as_of`, `targets`, `features` (including the baseline) and `weight`. A binary label is 1 for the
    positive class and 0 for the other. A missing value or label is None.
    """
    with _open_config(config, overrides) as (loaded_config, temporary_directory):
        yield from iter_sample_records(loaded_config, temporary_directory)


@contextmanager
def _open_config(config: ConfigLike, overrides: Sequence[str]) -> Iterator[tuple[Config, Path]]:
    """Yield the validated config, and a temporary directory for its event store."""
    loaded_config = load_config(config, overrides)
    validate_config(loaded_config)
    with create_temporary_directory() as temporary_directory:
        yield loaded_config, temporary_directory
