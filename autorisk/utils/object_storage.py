"""Transfer of files and directories between the local disk and Amazon S3 or Google Cloud Storage.

Credentials come from the environment, as the cloud's own SDK finds them. A directory is a key prefix.
"""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

lazy from pyarrow import fs

from autorisk.errors import InputError
from autorisk.utils.atomic_io import atomic_write
from autorisk.utils.hashing import hash_json
from autorisk.utils.temporary_directory import create_temporary_directory

_S3_SCHEMES = ("s3", "s3a", "s3n")
_GCS_SCHEMES = ("gs", "gcs")
_download_lock = threading.Lock()


def is_storage_url(path: Any) -> bool:
    """Return whether `path` is a URL of S3 or Google Cloud Storage."""
    return isinstance(path, str) and "://" in path and path.partition("://")[0].lower() in (*_S3_SCHEMES, *_GCS_SCHEMES)


def get_filesystem(url: str) -> tuple[fs.FileSystem, str]:
    """Return the file system of `url`, and the path `bucket/key` in it. No request is sent."""
    scheme, _, address = url.partition("://")
    if not is_storage_url(url):
        raise InputError(f"{scheme}:// is not supported; give a local path, or an s3:// or gs:// URL")
    bucket = address.partition("/")[0]
    if not bucket or ":" in bucket or "@" in bucket:
        raise InputError(f"expected {scheme}://BUCKET/KEY; give credentials and the endpoint in environment variables")
    if scheme.lower() in _GCS_SCHEMES:
        return fs.GcsFileSystem(), address.rstrip("/")
    filesystem = fs.S3FileSystem(
        region=os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"),
        endpoint_override=os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"),
    )
    return filesystem, address.rstrip("/")


def list_objects(url: str) -> dict[str, int]:
    """Return the size in bytes of each object under `url`, by its relative key. An object at `url` has the key ""."""
    with _open_filesystem(url) as (filesystem, root):
        return _list_objects(filesystem, root)


def fetch_cached(url: str) -> Path:
    """Return a local copy of the object or prefix at `url`, which exists until the process exits.

    The copy has the same name. It is downloaded again only if the ETag or other metadata of an object has changed.
    """
    with _open_filesystem(url) as (filesystem, root):
        keys = _list_existing_keys(filesystem, root, url)
        versions = [_read_object_version(filesystem, _join_key(root, key)) for key in keys]
        with _download_lock:
            local_path = _get_cache_directory(os.getpid()) / hash_json([url, keys, versions]) / _get_name(root)
            if not local_path.exists():
                with atomic_write(local_path) as temporary_path:
                    _download_objects(filesystem, root, keys, temporary_path)
    return local_path


@contextmanager
def open_input(location: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a local path unchanged, or a temporary copy of the object or prefix at a URL."""
    if "://" not in str(location):
        yield Path(location)
        return
    url = str(location)
    with create_temporary_directory() as directory:
        with _open_filesystem(url) as (filesystem, root):
            local_path = directory / _get_name(root)
            _download_objects(filesystem, root, _list_existing_keys(filesystem, root, url), local_path)
        yield local_path


@contextmanager
def open_output(location: str | os.PathLike[str], overwrite: bool = False) -> Iterator[Path]:
    """Yield the path at which the block creates a file or a directory.

    A local path is yielded unchanged. For a URL, a temporary path of the same name is yielded, and is passed to
    `upload_path` with `overwrite` if the block succeeds. An unusable URL raises `InputError` before the block starts.
    """
    if "://" not in str(location):
        yield Path(location)
        return
    url = str(location)
    with _open_filesystem(url) as (filesystem, root):
        _list_replaced_keys(filesystem, root, url, overwrite)
    with create_temporary_directory() as directory:
        yield directory / _get_name(root)
        upload_path(directory / _get_name(root), url, overwrite)


def upload_path(local_path: Path, url: str, overwrite: bool = False) -> None:
    """Upload a file or a directory to `url`. The objects of a directory appear one by one.

    Args:
        local_path: The file or directory.
        url: The destination. A single object there is always replaced.
        overwrite: Whether to replace the objects under the prefix `url`. Otherwise they raise `InputError`.
    """
    files = [path for path in local_path.rglob("*") if path.is_file()]
    file_by_key = {path.relative_to(local_path).as_posix(): path for path in files}
    if local_path.is_file():
        file_by_key = {"": local_path}
    with _open_filesystem(url) as (filesystem, root):
        replaced_keys = _list_replaced_keys(filesystem, root, url, overwrite)
        for key, path in file_by_key.items():
            fs.copy_files(str(path.absolute()), _join_key(root, key), destination_filesystem=filesystem)
        for key in replaced_keys - file_by_key.keys():
            filesystem.delete_file(_join_key(root, key))


@contextmanager
def _open_filesystem(url: str) -> Iterator[tuple[fs.FileSystem, str]]:
    """Yield the result of `get_filesystem`, and convert the errors of requests to `InputError`."""
    try:
        yield get_filesystem(url)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) and not isinstance(error, FileNotFoundError):  # Such as a full local disk.
            raise
        summary = str(error).partition("\n")[0]
        raise InputError(f"{url}: {summary}; check the URL, the credentials and the region") from None


@cache
def _get_cache_directory(_pid: int) -> Path:
    """Return the directory of downloads. Each process has its own, since it removes it on exit."""
    stack = ExitStack()
    atexit.register(lambda: stack.close() if os.getpid() == _pid else None)
    return stack.enter_context(create_temporary_directory())


def _list_objects(filesystem: fs.FileSystem, root: str) -> dict[str, int]:
    info = filesystem.get_file_info(root)
    if info.is_file:
        return {"": info.size}
    infos = filesystem.get_file_info(fs.FileSelector(root, allow_not_found=True, recursive=True))
    return dict(sorted((info.path.removeprefix(f"{root}/"), info.size) for info in infos if info.is_file))


def _list_existing_keys(filesystem: fs.FileSystem, root: str, url: str) -> list[str]:
    keys = list(_list_objects(filesystem, root))
    if not keys:
        raise InputError(f"{url}: no such object or prefix; correct the URL")
    return keys


def _list_replaced_keys(filesystem: fs.FileSystem, root: str, url: str, overwrite: bool) -> set[str]:
    bucket, _, key = root.partition("/")
    if not key:
        raise InputError(f"{url}: is an entire bucket; add a key, such as {url.rstrip('/')}/output")
    if filesystem.get_file_info(bucket).type == fs.FileType.NotFound:
        raise InputError(f"{url}: the bucket {bucket!r} does not exist; create it, or correct the URL")
    keys = set(_list_objects(filesystem, root))
    if keys - {""} and not overwrite:
        raise InputError(f"{url}: already holds {len(keys):,} objects; delete them, or give another prefix")
    return keys


def _read_object_version(filesystem: fs.FileSystem, path: str) -> str:
    with filesystem.open_input_file(path) as file:
        return repr(sorted(file.metadata().items()))


def _download_objects(filesystem: fs.FileSystem, root: str, keys: list[str], local_root: Path) -> None:
    for key in keys:
        local_path = local_root / key
        if not local_path.resolve().is_relative_to(local_root.resolve()):
            raise ValueError(f"the key {key!r} leads outside the prefix")
        local_path.parent.mkdir(parents=True, exist_ok=True)
        fs.copy_files(_join_key(root, key), str(local_path), source_filesystem=filesystem)


def _join_key(root: str, key: str) -> str:
    return f"{root}/{key}" if key else root


def _get_name(root: str) -> str:
    return PurePosixPath(root).name
