"""Parsing of the text before and after a number: its currency, its sign, and the words that say what it is."""

import re
from typing import NamedTuple

from autorisk.io.parsing.currencies import CURRENCY_SYMBOLS, ISO_CURRENCY_CODES
from autorisk.io.parsing.date_normalization import MONTH_NAMES

MAX_CONTEXT_WORDS = 3

_GENERIC_CURRENCY = "¤"
_IDEOGRAPHS = "\u3400-\u4e39\u4e3b-\u662e\u6630-\u9fff"  # Without 为 and 是, which mean "is".
_UNSPACED_CURRENCIES = "元|円|원|บาท|/[-=]"  # They follow a number, and the next word may follow them without a space.
_PUNCTUATED_SYMBOLS = "|".join(re.escape(symbol) for symbol in sorted(CURRENCY_SYMBOLS) if set(symbol) & set("./"))
_CURRENCY_SIGN_PATTERN = re.compile(
    rf"(?:\b[A-Z]{{1,2}})?[$¢-¥৳฿\u20a0-\u20c0￥]|人民币|\b(?:{_PUNCTUATED_SYMBOLS})|^ ?(?:{_UNSPACED_CURRENCIES})"
)
_LETTER_CURRENCIES = {"R", "N", "K", "P", "F"}  # Rand, naira, kwacha, peso and franc.
# In another case these are words, or the Vietnamese `TK` for an account.
_WORD_LIKE_CODES = {"all", "bob", "cop", "cup", "gel", "mad", "mop", "pen", "r", "ron", "sos", "tk", "top", "try"}
_CASE_SENSITIVE_CURRENCIES = {_GENERIC_CURRENCY, "Tk", *ISO_CURRENCY_CODES, *_LETTER_CURRENCIES}
_LOWERCASE_CURRENCIES = {name.lower() for name in CURRENCY_SYMBOLS | ISO_CURRENCY_CODES} - _WORD_LIKE_CODES
_MONTH_WORDS = {name for names in MONTH_NAMES for name in names.split()}
_DATE_UNIT_PATTERN = re.compile(r"(?i)(?:st|nd|rd|th|er|h|hs|hrs| ?[ap]\.?m)\b| ?[年月日号號时時点分년월일시]")
_MULTIPLIERS = {"k": 1e3, "rb": 1e3, "万": 1e4, "萬": 1e4, "만": 1e4, "jt": 1e6}
_MULTIPLIER_PATTERN = re.compile(r"(?:k|rb|jt)\b|[万萬만]")

# The complement of spaces, digits, punctuation and symbols. Unlike `\w`, it includes combining marks.
_LETTER = r"[^\s\x00-@\[-`{-\xbf،؛؟ـ।\u2000-\u2bff\u3000-\u9fff\uff00-\uff65\U0001f000-\U0001ffff]"
_CLAUSE_DELIMITERS = frozenset(".,;!?|\n。，、；！？،؛؟।")
# A token is a word, one or two ideographs, a run of katakana, a currency sign or a clause delimiter.
_TOKEN_PATTERN = re.compile(
    rf"{_LETTER}+|[{_IDEOGRAPHS}]{{1,2}}|[\u30a1-\u30ff]+|[{_GENERIC_CURRENCY}{''.join(sorted(_CLAUSE_DELIMITERS))}]"
)
_MINUS_PATTERN = re.compile(r"(?:(?<![A-Za-z])|(?<=[A-Z]{3})|(?<=sh)|(?<=R[sp]))[-−](?:[A-Za-z¤]{1,4}\.? ?)?\Z")
_CODE_PREFIX_PATTERN = re.compile(r"(?:[A-Z*•#_/]|\bx+|[A-Z]-|\.\.)\Z")
_CODE_SUFFIX_PATTERN = re.compile(r"(?![CD]R\b)[A-Z]+(?![a-z])|[*@_]|x{2}")


class Affix(NamedTuple):
    """What the text on one side of a number says about it.

    Attributes:
        words: Up to `MAX_CONTEXT_WORDS` lower-case words of the nearest clause, the nearest first.
        currency: The adjacent currency, or "".
        factor: The sign times the multiplier, such as 1,000 for `k`.
        is_code: Whether the number is attached to capital letters or a mask, as in `QX12` or `**1234`.
        is_date: Whether the number is next to a month or a unit of dates and times.
        is_detached: Whether punctuation separates `words` from the number.
    """

    words: tuple[str, ...]
    currency: str
    factor: float
    is_code: bool
    is_date: bool
    is_detached: bool


def parse_prefix(text: str) -> Affix:
    """Parse the text that precedes a number."""
    text = _CURRENCY_SIGN_PATTERN.sub(_GENERIC_CURRENCY, text)
    # Tokenizing the reversed text pairs ideographs from the number outwards.
    tokens = [token[::-1] for token in _TOKEN_PATTERN.findall(text[::-1])]
    currency_index = int(tokens[:1] == ["."])  # As in `Rs.500`.
    currency = "".join(filter(_is_currency, tokens[currency_index : currency_index + 1]))
    if currency in _LETTER_CURRENCIES - {"R"} and not text.endswith(currency):
        currency = ""
    if currency:
        tokens = tokens[currency_index + 1 :]
    is_detached = bool(tokens) and tokens[0] in _CLAUSE_DELIMITERS
    words = _select_words(tokens[is_detached:])
    ending_start = max(0, len(text) - 8)
    return Affix(
        words=words,
        currency=currency,
        factor=-1 if _MINUS_PATTERN.search(text, ending_start) else 1,
        is_code=not currency and bool(_CODE_PREFIX_PATTERN.search(text, ending_start)),
        is_date=bool(words) and words[0] in _MONTH_WORDS,
        is_detached=is_detached,
    )


def parse_suffix(text: str) -> Affix:
    """Parse the text that follows a number. Its words end before a capitalized one, which is usually a name."""
    factor = 1.0
    if multiplier := _MULTIPLIER_PATTERN.match(text):
        factor = _MULTIPLIERS[multiplier[0]]
        text = text[multiplier.end() :]
    tokens = _TOKEN_PATTERN.findall(_CURRENCY_SIGN_PATTERN.sub(f" {_GENERIC_CURRENCY} ", text))
    currency = tokens.pop(0) if tokens and _is_currency(tokens[0]) else ""
    if tokens and tokens[0].lower() == "dr":
        factor = -factor
    name_index = next((index for index in range(1, len(tokens)) if tokens[index][0].isupper()), None)
    words = _select_words(tokens[:name_index])
    return Affix(
        words=words,
        currency=currency,
        factor=factor,
        is_code=not currency and bool(_CODE_SUFFIX_PATTERN.match(text)),
        is_date=bool(_DATE_UNIT_PATTERN.match(text) or (words and words[0] in _MONTH_WORDS)),
        is_detached=False,
    )


def _is_currency(token: str) -> bool:
    return token in _CASE_SENSITIVE_CURRENCIES or token.lower() in _LOWERCASE_CURRENCIES


def _select_words(tokens: list[str]) -> tuple[str, ...]:
    """Return the first words of the first clause, without particles such as `is` and names in capitals."""
    words = []
    for token in tokens:
        if token in _CLAUSE_DELIMITERS:
            break
        is_particle = len(token) < (3 if token < "\u0900" else 2)  # Words of Asian scripts have fewer characters.
        if not is_particle and not _is_currency(token):
            words.append(token)
    words = [word for word in words if not word.isupper()] or words
    return tuple(word.lower() for word in words[:MAX_CONTEXT_WORDS])
