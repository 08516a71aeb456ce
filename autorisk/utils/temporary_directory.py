"""Temporary directories that are also cleaned up when the process is terminated, because they hold user data.

A directory is removed when its context exits or on SIGTERM. After SIGKILL, the next process that creates a temporary
directory removes it.
"""

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

from filelock import FileLock

type _SignalHandler = Callable[[int, FrameType | None], None] | signal.Handlers

_PREFIX = "autorisk-scratch-"
_LOCK_FILENAME = "lock"
_CONTENT_DIRECTORY_NAME = "files"
# The creating process is recorded so that a forked data loader does not remove its parent's paths.
_pid_by_path: dict[Path, int] = {}


@contextmanager
def create_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield an empty directory that only the current user can access, under `parent` or else under `TMPDIR`."""
    _remove_stale_directories(Path(tempfile.gettempdir()))
    if parent:
        _remove_stale_directories(parent)
    root = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with remove_on_sigterm(root), FileLock(root / _LOCK_FILENAME, thread_local=False):
            # Created while the lock is held: if it exists and the lock is free, its process has exited.
            content_directory = root / _CONTENT_DIRECTORY_NAME
            content_directory.mkdir()
            yield content_directory
    finally:
        _remove_ignoring_errors(root)


@contextmanager
def remove_on_sigterm(path: Path) -> Iterator[None]:
    """Remove the file or directory at `path` if SIGTERM terminates the process during the block.

    Only the default SIGTERM handler is replaced, and it is restored when the last such block exits.
    """
    _pid_by_path[path] = os.getpid()
    _replace_sigterm_handler(signal.SIG_DFL, _handle_sigterm)
    try:
        yield
    finally:
        _pid_by_path.pop(path, None)
        if not _pid_by_path:
            _replace_sigterm_handler(_handle_sigterm, signal.SIG_DFL)


def _replace_sigterm_handler(expected_handler: _SignalHandler, new_handler: _SignalHandler) -> None:
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and signal.getsignal(signal.SIGTERM) == expected_handler:
        signal.signal(signal.SIGTERM, new_handler)


def _handle_sigterm(signal_number: int, _frame: FrameType | None) -> None:
    """Remove this process's paths and re-raise the signal. DuckDB and Arrow would catch and convert an exception."""
    for path, pid in list(_pid_by_path.items()):
        if pid == os.getpid():
            _remove_ignoring_errors(path)
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    os._exit(128 + signal_number)  # PID 1 of a container ignores signals that have no handler.


def _remove_stale_directories(parent: Path) -> None:
    for root in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # It is locked, or another process has just removed it.
            is_current_users = not root.is_symlink() and (os.name == "nt" or root.stat().st_uid == os.getuid())
            if is_current_users and (root / _CONTENT_DIRECTORY_NAME).is_dir():
                with FileLock(root / _LOCK_FILENAME, blocking=False):
                    pass
                _remove_ignoring_errors(root)


def _remove_ignoring_errors(path: Path) -> None:
    """Remove a file or directory. Windows cannot delete a memory-mapped file, which is left for a later process."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
