"""Locating the numbers in free text, in the digits of any script and with any digit grouping."""

import re
import unicodedata

import pyarrow as pa
import pyarrow.compute as pc

# Digits that are grouped by spaces, or else joined by any separators. A date or a time is therefore one match.
_NUMBER_PATTERN = r"\d{1,3}(?:[ \x{a0}\x{2009}\x{202f}]\d{3})+\b(?:[.,]\d+)?|\d+(?:[.,'’/:-]\d+)*"
_REPLACEMENTS = [
    ("[\u061c\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069]", ""),  # Zero-width spaces and directional marks.
    (r"(\.\d\d,)(\d\d?[-/])", r"\1 \2"),  # A date directly after an amount.
    (r"([A-Za-z][ .])\.(\d\d?)\b", r"\g<1>0.\2"),  # `USD .50`.
]
_IRREGULAR_TEXT_PATTERN = "|".join([r"[^\P{Nd}0-9]", *(pattern for pattern, _ in _REPLACEMENTS)])
_ASCII_SEPARATORS = str.maketrans("٫٬．，：／", ".,.,:/")
_DELIMITER = "\x1f"


def mask_numbers(texts: pa.Array) -> pa.Array:
    """Replace each number by the word `0`, so that the result does not depend on its value or its format."""
    return pc.replace_substring_regex(_normalize_numbers(texts), rf" ?(?:{_NUMBER_PATTERN}) ?", " 0 ")


def split_at_numbers(texts: pa.Array) -> pa.ListArray:
    """Split each text into `[text, number, text, ..., number, text]`, with the numbers in ASCII digits."""
    texts = pc.replace_substring(_normalize_numbers(texts), _DELIMITER, " ")
    delimited_texts = pc.replace_substring_regex(texts, _NUMBER_PATTERN, rf"{_DELIMITER}\0{_DELIMITER}")
    return pc.split_pattern(delimited_texts, _DELIMITER)


def _normalize_numbers(texts: pa.Array) -> pa.Array:
    """Rewrite the few texts whose numbers `_NUMBER_PATTERN` would not match as they are."""
    is_irregular = pc.match_substring_regex(texts, _IRREGULAR_TEXT_PATTERN).fill_null(False)
    if not is_irregular.true_count:
        return texts
    normalized_texts = [_normalize_text(text) for text in texts.filter(is_irregular).to_pylist()]
    return pc.replace_with_mask(texts, is_irregular, pa.array(normalized_texts, texts.type))


def _normalize_text(text: str) -> str:
    text = re.sub(r"\d", lambda match: str(unicodedata.decimal(match[0])), text).translate(_ASCII_SEPARATORS)
    for pattern, replacement in _REPLACEMENTS:
        text = re.sub(pattern, replacement, text, flags=re.ASCII)
    return text
