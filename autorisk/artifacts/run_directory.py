"""The layout of a run directory, and the lock that allows one writer at a time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
lazy from pyarrow.parquet import write_table

from autorisk.config import Config, load_config
from autorisk.config.paths import is_url, resolve_path
from autorisk.errors import InputError
from autorisk.utils.atomic_io import PARTIAL_SUFFIX, atomic_write, remove_path
from autorisk.utils.serialization import read_json, write_json
lazy from autorisk.io.readers.memory import to_arrow_table
lazy from autorisk.utils.object_storage import fetch_cached

_CONFIG_SECTIONS = ("sources", "samples", "split", "model", "tasks", "train")
_OUTPUT_SUFFIXES = frozenset({".parquet", ".pq", ".csv", ".arrow"})  # of outputs, which are written without the lock


class RunDirectory:
    """The paths in a run directory, none of which need exist yet.

    Attributes:
        path: The absolute path of the directory.
        config_path: The config with its defaults, overrides and absolute paths.
        inputs_directory: Copies of the tables that were passed in memory.
        store_directory: The event store.
        checkpoint_path: The state of an unfinished run.
        log_directory: The TensorBoard logs.
        model_directory: The trained model.
        seen_until_path: In a causal or warm-started run, each user's timestamp from which pretraining saw no event.
        summary_path: The training summary. It is written last, so a run that has it is finished.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Open a local directory, or download the one at a storage URL."""
        self._url = str(path) if is_url(path) else None
        self.path = fetch_cached(self._url) if self._url else Path(os.path.abspath(path))
        self.config_path = self.path / "config.json"
        self.inputs_directory = self.path / "inputs"
        self.store_directory = self.path / "store"
        self.checkpoint_path = self.path / "checkpoint.pt"
        self.log_directory = self.path / "logs"
        self.model_directory = self.path / "model"
        self.seen_until_path = self.path / "seen_until.npy"
        self.summary_path = self.path / "train.json"
        self._lock_path = self.path / ".lock"

    def read_config(self) -> Config:
        """Return the config that the run was started with."""
        config = Config.parse(read_json(self.config_path), str(self.config_path))
        for file in config.iter_files():
            file.path = resolve_path(file.path, self.path)  # the paths in `inputs/` are relative
        return config

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the run's write lock during the block. Raise `InputError` at once if another command holds it."""
        if self._url:  # whatever is written to the download would be lost
            raise InputError(f"{self._url}: is read-only, and this command writes to the run; copy it to a directory")
        file_lock = FileLock(self._lock_path, blocking=False)
        try:
            file_lock.acquire()
        except Timeout:
            raise InputError(f"{self.path}: another command is writing to this run; wait for it to finish") from None
        try:
            for partial_path in self.path.rglob(f".*{PARTIAL_SUFFIX}"):  # left by a command that was killed
                if _OUTPUT_SUFFIXES.isdisjoint(partial_path.suffixes):
                    remove_path(partial_path)
            yield
        finally:
            file_lock.release()

    @contextmanager
    def claim_for_training(self, config: Config) -> Iterator[Config]:
        """Create and lock the directory for a new or resumed run, and save `config` in it.

        If the block raises `InputError` before there is a checkpoint, the run's files are removed, so that the
        corrected command can use the same directory.

        Yields:
            The saved config, in which tables that were in memory are Parquet files.
        """
        self._check_available()
        created_directories = [directory for directory in [self.path, *self.path.parents] if not directory.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        with self.lock():
            self._check_available()
            serialized_config, memory_tables = _serialize_config(config)
            previous_config = self._read_serialized_config()
            changed_key = previous_config and _find_first_difference(previous_config, serialized_config)
            if changed_key:
                raise InputError(
                    f"{self.path}: holds an unfinished run with another `{changed_key}`; choose another --out"
                )
            try:
                write_json(self.config_path, serialized_config)
                for relative_path, table in memory_tables.items():
                    with atomic_write(self.path / relative_path) as temporary_path:
                        write_table(to_arrow_table("a table in the config", table), temporary_path)
                yield self.read_config()
            except InputError:
                if not self.checkpoint_path.exists():
                    self._remove_unfinished_run(created_directories)
                raise

    def _check_available(self) -> None:
        """Raise unless the directory is absent, is empty, or holds an unfinished run."""
        if self.summary_path.exists():
            raise InputError(
                f"{self.path}: holds a finished run, which `autorisk.load` opens; delete it, or choose another --out"
            )
        if self.path.is_file():
            raise InputError(f"{self.path}: is a file; give a new directory as --out")
        if not self._read_serialized_config() and any(not path.name.startswith(".") for path in self.path.glob("*")):
            raise InputError(f"{self.path}: is not empty and holds no run; give a new directory as --out")

    def _read_serialized_config(self) -> dict[str, Any] | None:
        """Return the config that a previous `train` saved here, or None.

        The config identifies a run. The lock file cannot, because some platforms delete it on release.
        """
        with suppress(OSError, ValueError, TypeError, InputError):
            content = read_json(self.config_path)
            if all(section in content for section in _CONFIG_SECTIONS):
                return Config.parse(content).model_dump(mode="json")  # adds the defaults of newer keys
        return None

    def _remove_unfinished_run(self, created_directories: list[Path]) -> None:
        for path in (self.inputs_directory, self.store_directory, self.log_directory, self.config_path):
            remove_path(path)
        with suppress(OSError):  # a directory may hold other files, and Windows cannot delete an open lock file
            self._lock_path.unlink(missing_ok=True)
            for directory in created_directories:
                directory.rmdir()


def _serialize_config(config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the config as JSON values, and its tables in memory by the relative paths that replace them."""
    config = load_config(config)  # a copy
    memory_tables = {}
    for file_index, file in enumerate(config.iter_files()):
        if not isinstance(file.path, str):
            relative_path = f"inputs/{file_index}.parquet"
            memory_tables[relative_path] = file.path
            file.path = relative_path
    return config.model_dump(mode="json"), memory_tables


def _find_first_difference(first: Any, second: Any, config_key: str = "") -> str | None:
    """Return the dotted key of the first difference between two JSON values, or None. The order of keys counts."""
    if not isinstance(first, dict):
        return None if first == second else config_key or "config"
    if not isinstance(second, dict) or list(first) != list(second):
        return config_key or "config"
    differences = (_find_first_difference(first[key], second[key], f"{config_key}.{key}".lstrip(".")) for key in first)
    return next(filter(None, differences), None)
