"""The exception type for errors that the user can correct."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_MIN_SIMILARITY = 0.5
_MAX_LISTED_NAMES = 30
_MAX_NAME_LENGTH = 40
# A password after the user name of a URL, which a message may have truncated, and the value of a secret parameter.
# `Path` collapses the two slashes. Neither a port nor a reference such as ${DB_PASSWORD} matches.
_CREDENTIAL_PATTERN = re.compile(
    r"(\w\w://?[^/:@\s]*:)(?!\$\{\w+\}@|\d+(?:[/?;:'\"\s]|$))(?:\S+(?=@)|[^\s'\"]+)"
    r"|([?&;][\w.-]*(?:password|pwd|token|secret|key|sig|signature|credential)=)(?!\$\{\w+\})[^&;\s'\"]+",
    re.IGNORECASE,
)


class InputError(Exception):
    """Invalid input or configuration. The message gives the location, the invalid value and a hint."""

    def __init__(self, message: str) -> None:
        super().__init__(redact_credentials(message))


def redact_credentials(text: str) -> str:
    """Replace the passwords, tokens and keys of the URLs in `text` with `***`."""
    return _CREDENTIAL_PATTERN.sub(r"\1\2***", text)


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a hint for the unknown `name`: the closest of `known_names`, or else a list of them."""
    candidates = list(known_names)
    matches = get_close_matches(name, candidates, n=1, cutoff=_MIN_SIMILARITY)
    if matches:
        return f"did you mean {matches[0]!r}?"
    listed_names = (repr(candidate[:_MAX_NAME_LENGTH]) for candidate in candidates[:_MAX_LISTED_NAMES])
    return "expected one of " + ", ".join(listed_names)
