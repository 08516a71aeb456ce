"""Validation and resolution of the `path` setting: a file system path, a database URL or an in-memory table."""

import os
import re
from typing import Any

from autorisk.errors import redact_credentials

_URL_SCHEME = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
# A password after the user name or in a query parameter. A reference such as ${DB_PASSWORD} does not match.
_LITERAL_PASSWORD = re.compile(
    r"://[^/:@]*:(?!\$\{\w+\}@)(?!\d+/[^@]*\?).+@|[?&;]\w*(?:password|pwd|token|secret)=(?!\$\{\w+\}(?:[&;]|$))",
    re.IGNORECASE,
)


def is_url(path: Any) -> bool:
    """Return whether `path` is a string that starts with a URL scheme."""
    return isinstance(path, str) and bool(_URL_SCHEME.match(path))


def resolve_path(path: str | os.PathLike[str], base_directory: str | os.PathLike[str] = ".") -> str:
    """Expand `~` in `path` and make it absolute, relative to `base_directory`. A URL is returned unchanged."""
    if is_url(path):
        return str(path)
    return os.path.abspath(os.path.join(base_directory, os.path.expanduser(path)))


def validate_path(path: Any) -> Any:
    """Return a path or URL as a string, and an in-memory table unchanged.

    Raises:
        ValueError: If `path` has another type, or is a URL that contains a literal password.
    """
    if is_url(path) and (_LITERAL_PASSWORD.search(path) or redact_credentials(path) != path):
        raise ValueError(
            "holds a password, which would be saved with the run; put it in an environment variable, and write "
            "${ITS_NAME} instead"
        )
    if isinstance(path, str | os.PathLike):
        return os.fspath(path)
    if hasattr(path, "__arrow_c_stream__"):
        return path
    raise ValueError(
        f"found {path!r:.60}; give a file, glob, directory or database URL (from Python, a pandas or Arrow table)"
    )
