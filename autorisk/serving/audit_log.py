"""The audit log: one JSON line for each score."""

import os
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_json


class AuditLog:
    """Appends to a file that only its owner can read. Each write opens it again, so it can be rotated by renaming."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Create the file if it does not exist. Raises `OSError` if it is not writable."""
        self._path = Path(path).absolute()
        self.append([])

    def append(self, decisions: list[dict[str, Any]]) -> None:
        """Write a line for each decision, with the current time. Raises `OSError` unless all of them were written."""
        timestamp = {"time": datetime.now(UTC).isoformat(timespec="microseconds")}
        lines = b"".join(to_json(timestamp | decision) + b"\n" for decision in decisions)
        with open(self._path, "ab", opener=partial(os.open, mode=0o600)) as file:
            file.write(lines)
