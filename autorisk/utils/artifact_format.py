"""Versioned, fingerprinted directories: the container format of models, fine-tuned models and scorers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from autorisk.errors import InputError
from autorisk.utils.atomic_io import atomic_write
from autorisk.utils.hashing import hash_file, hash_json
from autorisk.utils.serialization import read_json, write_json

_CORRUPTION_ERRORS = (OSError, ValueError, LookupError, TypeError, RuntimeError, AttributeError, SafetensorError)


@dataclass(frozen=True)
class ArtifactFormat:
    """One type of artifact directory.

    The directory has a JSON metadata file with the keys `format` (the version), `files` and `fingerprint`.

    Attributes:
        name: The name of the artifact type in error messages.
        metadata_filename: The name of the metadata file.
        version: The format version that is written, and the highest that can be read.
        hint: How to recover from a corrupt directory.
        compute_legacy_fingerprint: Computes the fingerprint from the directory and metadata that has no `files`.
    """

    name: str
    metadata_filename: str
    version: int
    hint: str
    compute_legacy_fingerprint: Callable[[Path, dict[str, Any]], str]

    @contextmanager
    def write_directory(self, directory: Path, metadata: dict[str, Any]) -> Iterator[Path]:
        """Yield an empty temporary directory for the artifact's files, which then atomically replaces `directory`.

        After the block, `format`, `files` and `fingerprint` are added to `metadata` in place, and it is written.
        """
        with atomic_write(directory) as temporary_directory:
            temporary_directory.mkdir()
            yield temporary_directory
            metadata["format"] = self.version
            metadata["files"] = sorted(path.name for path in temporary_directory.iterdir())
            metadata["fingerprint"] = compute_fingerprint(temporary_directory, metadata)
            write_json(temporary_directory / self.metadata_filename, metadata)

    @contextmanager
    def read_directory(self, directory: Path, verified_fingerprint: str | None = None) -> Iterator[dict[str, Any]]:
        """Verify the version and fingerprint of `directory`, and yield its metadata as stored.

        Args:
            directory: The artifact directory.
            verified_fingerprint: The fingerprint that a previous call verified. If set, the files are not hashed
                again, and the metadata must still have this fingerprint.

        Raises:
            InputError: If verification fails, or if the block raises an error that a corrupt file could cause.
        """
        try:
            metadata = read_json(directory / self.metadata_filename)
            if metadata["format"] > self.version:
                raise InputError(
                    f"{directory}: has format {metadata['format']}, but this release supports formats up to "
                    f"{self.version}; upgrade autorisk"
                )
            if verified_fingerprint is None:
                fingerprint_function = compute_fingerprint if "files" in metadata else self.compute_legacy_fingerprint
                if metadata["fingerprint"] != fingerprint_function(directory, metadata):
                    raise ValueError("its files do not match their fingerprint")
            elif metadata["fingerprint"] != verified_fingerprint:
                raise InputError(f"{directory}: was replaced after it was opened; open it again")
            yield metadata
        except _CORRUPTION_ERRORS as error:
            raise InputError(f"{directory}: is not a valid {self.name} ({error!s:.200}); {self.hint}") from None


def compute_fingerprint(directory: Path, metadata: dict[str, Any]) -> str:
    """Hash `metadata`, except its `fingerprint`, together with the content of the `files` that it lists."""
    hashed_metadata = {key: value for key, value in metadata.items() if key != "fingerprint"}
    # The metadata is untrusted: using only the base name prevents path traversal.
    file_hashes = [hash_file(directory / Path(filename).name) for filename in metadata["files"]]
    return hash_json([hashed_metadata, file_hashes])
