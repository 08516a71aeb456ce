"""Atomic replacement and removal of files and directories."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autorisk.utils.temporary_directory import remove_on_sigterm

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary sibling of `path`, and rename it to `path` if the block succeeds.

    The block creates the temporary path as a file or a directory. It is removed if the block fails. Its
    content is flushed to disk before the rename, so that a power failure cannot leave an incomplete `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with remove_on_sigterm(temporary_path):
            yield temporary_path
            for written_path in [*temporary_path.rglob("*"), temporary_path]:
                _sync_path(written_path)
        if temporary_path.is_dir():
            remove_path(path)
        temporary_path.replace(path)
        _sync_path(path.parent)
    except OSError as error:
        if error.errno and not error.filename:  # The error of a failed write() has no filename.
            error.filename = str(path)
        raise
    finally:
        remove_path(temporary_path)


def remove_path(path: Path) -> None:
    """Delete the file or directory at `path`, if it exists."""
    if path.is_dir():
        # Renamed first, so that a killed process never leaves an incomplete directory at `path`.
        shutil.rmtree(path.rename(path.with_name(f".{path.name}.old{PARTIAL_SUFFIX}")))
    else:
        path.unlink(missing_ok=True)


def _sync_path(path: Path) -> None:
    """Flush the content of a file, or the entries of a directory, to disk."""
    is_windows = os.name == "nt"
    if is_windows and path.is_dir():  # Windows cannot open a directory, and flushes only a file that is open to write.
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot flush a directory.
            raise
    finally:
        os.close(descriptor)
