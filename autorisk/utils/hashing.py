"""SHA-256 content hashes for fingerprints and cache keys. Saved artifacts contain them, so they must stay stable."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

_SHORT_HASH_LENGTH = 16
_CACHE_KEY_LENGTH = 32


def hash_json(content: Any) -> str:
    """Return a 16-digit hexadecimal hash of JSON-serialisable `content`. The order of keys affects it."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:_SHORT_HASH_LENGTH]


def hash_file(path: Path) -> str:
    """Return the full hexadecimal hash of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(paths: Iterable[Path]) -> str:
    """Return a 16-digit hexadecimal hash of the files' contents, in order."""
    digests = b"".join(bytes.fromhex(hash_file(path)) for path in paths)
    return hashlib.sha256(digests).hexdigest()[:_SHORT_HASH_LENGTH]


def hash_array(array: np.ndarray) -> str:
    """Return the full hexadecimal hash of an array's bytes in C order. The shape and dtype are not hashed."""
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()


def hash_arrays(*arrays: np.ndarray) -> str:
    """Return a 16-digit hexadecimal hash of several arrays, in order."""
    return hash_json([hash_array(array) for array in arrays])


def compute_cache_key(prefix: str, arrays: Iterable[np.ndarray]) -> str:
    """Return a 32-digit hexadecimal hash of `prefix` followed by the bytes of `arrays`."""
    hasher = hashlib.sha256(prefix.encode())
    for array in arrays:
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.hexdigest()[:_CACHE_KEY_LENGTH]
