"""Common prefixes and suffixes of names."""

import re
from collections.abc import Iterable
from itertools import takewhile


def find_common_prefix(texts: Iterable[str]) -> str:
    """Return the longest string that all `texts` start with."""
    equal_characters = takewhile(lambda characters: len(set(characters)) == 1, zip(*texts, strict=False))
    return "".join(characters[0] for characters in equal_characters)


def find_delimited_prefix(texts: Iterable[str]) -> str:
    """Return the common prefix up to its last separator. Letters and digits after that may belong to an id."""
    return re.sub(r"[^\W_]*$", "", find_common_prefix(texts))


def find_delimited_suffix(texts: Iterable[str]) -> str:
    """Return the common suffix from its first separator."""
    return find_delimited_prefix(text[::-1] for text in texts)[::-1]
