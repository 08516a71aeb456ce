"""Listing and extraction of the files in zip archives."""

import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from autorisk.errors import InputError
from autorisk.io.readers.discovery import get_local_path

_MAX_LISTED_ENTRIES = 30
_ENCRYPTED_FLAG = 0x1  # Bit 0 of an entry's general-purpose flags.


def list_zip_entries(path: str) -> list[str]:
    """Return the sorted names of the non-empty files in an archive, except hidden ones such as `__MACOSX/*`."""
    with _open_archive(path) as archive:
        return _list_data_entries(archive)


def extract_zip_entries(path: str, pattern: str | None, temporary_directory: Path) -> Iterator[tuple[str, Path]]:
    """Extract files from an archive, and yield each one's name for error messages and its extracted path.

    Args:
        path: The archive.
        pattern: The name of an entry, or a glob. None requires the archive to have exactly one file.
        temporary_directory: The directory to extract to.
    """
    with _open_archive(path) as archive:
        names = _list_data_entries(archive)
        selected_names = [name for name in names if not pattern or name == pattern or fnmatchcase(name, pattern)]
        if not selected_names or (len(selected_names) > 1 and not pattern):
            listing = ", ".join(map(repr, names[:_MAX_LISTED_ENTRIES])) or "no file"
            raise InputError(f"{path}: holds {listing}; name one as `table`, or several with a glob such as '*.csv'")
        for name in selected_names:
            if archive.getinfo(name).flag_bits & _ENCRYPTED_FLAG:
                raise InputError(f"{path}: has a password; unpack it, or copy it again")
            output_path = temporary_directory / uuid.uuid4().hex  # The entry's own name could traverse directories.
            with archive.open(name) as input_file, output_path.open("wb") as output_file:
                shutil.copyfileobj(input_file, output_file)
            yield f"{path}/{name}", output_path


@contextmanager
def _open_archive(path: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(get_local_path(path)) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{path}: is not a readable zip ({error}); unpack it, or copy it again") from None


def _list_data_entries(archive: zipfile.ZipFile) -> list[str]:
    names = [entry.filename for entry in archive.infolist() if entry.file_size]
    return sorted(name for name in names if not any(segment.startswith(("_", ".")) for segment in Path(name).parts))
