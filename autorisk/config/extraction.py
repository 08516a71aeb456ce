"""The regular expression of a field's `extract` setting, in the syntax of RE2, which matches in linear time."""

import re

lazy import pyarrow as pa
lazy import pyarrow.compute as pc

EXTRACT_GROUP_NAME = "value"
# Quoted text, an escape and a character class are matched only so that the parentheses inside them are skipped.
_TOKEN = re.compile(
    r"\\Q.*?(?:\\E|$)|\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]|(?P<group>\((?!\?)|\(\?P?<\w+>)", re.DOTALL
)


def name_capturing_group(pattern: str) -> str:
    """Return `pattern` with its capturing group named `EXTRACT_GROUP_NAME`, since Arrow accepts only named groups.

    A pattern without a group is captured as a whole.

    Raises:
        ValueError: If `pattern` has more than one capturing group.
    """
    groups = [token for token in _TOKEN.finditer(pattern) if token["group"]]
    if len(groups) > 1:
        raise ValueError(f"has {len(groups)} capturing groups; keep one, and write the others as (?:...)")
    if not groups:
        return f"(?P<{EXTRACT_GROUP_NAME}>{pattern})"
    return f"{pattern[: groups[0].start()]}(?P<{EXTRACT_GROUP_NAME}>{pattern[groups[0].end() :]}"


def validate_extract_pattern(pattern: str) -> str:
    """Return `pattern`. Raise `ValueError` if it is empty, is not valid RE2 or has more than one capturing group."""
    if not pattern:
        raise ValueError("is empty; give a regular expression, or remove the key")
    try:
        pc.match_substring_regex(pa.array([""]), pattern)
        pc.extract_regex(pa.array([""]), name_capturing_group(pattern))
    except pa.ArrowInvalid as error:
        raise ValueError(f"{error}; use the syntax of RE2, which has no lookaround and no backreference") from None
    return pattern
