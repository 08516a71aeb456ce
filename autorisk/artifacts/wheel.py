"""A wheel of the installed package, so that an exported model runs with exactly the code that exported it."""

import base64
import hashlib
import zipfile
from collections.abc import Iterator, Sequence
from importlib.metadata import metadata
from pathlib import Path

from autorisk.utils.hashing import hash_json
from autorisk.version import __version__

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_WHEEL_METADATA = "Wheel-Version: 1.0\nGenerator: autorisk\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write_wheel(directory: Path, requirements: Sequence[str]) -> str:
    """Write a wheel that depends only on `requirements` into `directory`.

    Returns:
        The wheel's version. Its local segment is a hash of the content, so no package index can supply it.
    """
    files = dict(sorted(_iter_package_files()))
    content_hash = hash_json([list(requirements), {name: _hash_content(content) for name, content in files.items()}])
    version = f"{__version__}+h{content_hash}"
    installed_metadata = metadata("autorisk")
    metadata_lines = [
        "Metadata-Version: 2.1",
        "Name: autorisk",
        f"Version: {version}",
        *(f"{key}: {installed_metadata[key]}" for key in ("Summary", "License", "Requires-Python")),
        *(f"Requires-Dist: {requirement}" for requirement in requirements),
    ]
    info_directory = f"autorisk-{version}.dist-info"
    files[f"{info_directory}/METADATA"] = "\n".join([*metadata_lines, ""]).encode()
    files[f"{info_directory}/WHEEL"] = _WHEEL_METADATA.encode()
    records = [f"{name},sha256={_hash_content(content)},{len(content)}" for name, content in files.items()]
    files[f"{info_directory}/RECORD"] = "\n".join([*records, f"{info_directory}/RECORD,,", ""]).encode()
    with zipfile.ZipFile(directory / f"autorisk-{version}-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
    return version


def _iter_package_files() -> Iterator[tuple[str, bytes]]:
    """Yield the archive name and the content of each file. In a clone, some subpackages are symbolic links."""
    for directory, _, filenames in _PACKAGE_DIRECTORY.walk(follow_symlinks=True):
        if directory.name != "__pycache__":
            for path in map(directory.joinpath, filenames):
                yield path.relative_to(_PACKAGE_DIRECTORY.parent).as_posix(), path.read_bytes()


def _hash_content(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
