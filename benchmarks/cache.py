"""A disk cache of intermediate results, from which a long benchmark resumes."""

import pickle
from collections.abc import Callable
from pathlib import Path

from autorisk.utils.atomic_io import atomic_write
from autorisk.utils.hashing import hash_json


def load_or_compute[Result](directory: Path, key: object, compute: Callable[[], Result]) -> Result:
    """Return the cached result for `key`, which is JSON-serializable, and call `compute` if there is none."""
    path = directory / f"{hash_json(key)}.pickle"
    if not path.exists():
        result = compute()
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(pickle.dumps(result))
    return pickle.loads(path.read_bytes())
