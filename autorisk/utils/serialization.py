"""Reading and writing JSON files."""

import json
from pathlib import Path
from typing import Any

from autorisk.utils.atomic_io import atomic_write


def write_json(path: Path, content: Any) -> None:
    """Write `content` atomically as indented UTF-8 JSON. NaN and infinity raise `ValueError`."""
    with atomic_write(path) as temporary_path:
        text = json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False)
        temporary_path.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    """Return the parsed content of a UTF-8 JSON file."""
    return json.loads(path.read_text(encoding="utf-8"))
