"""The numbers in texts that may be amounts, with their values and contexts. Each text is read on its own."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.data.text_amounts.affixes import Affix, parse_prefix, parse_suffix
from autorisk.io.parsing.amounts import parse_standalone_amounts
from autorisk.utils.numbers_in_text import split_at_numbers
from autorisk.utils.personal_data import match_regex

_PREFIX_LENGTH = 48  # characters
_SUFFIX_LENGTH = 28
_MAX_VALUE_WITHOUT_CURRENCY = 1e9  # A larger number is a phone number or an account number.
_MAX_VALUE = 1e15
_MAX_DAY_OR_MINUTE = 60
_YEAR_RANGE = (1900, 2100)
_THREE_DECIMAL_CURRENCIES = ["BHD", "JOD", "KWD", "LYD", "OMR", "TND", "KD", "دينار"]
_NUMBER_PLACEHOLDER = "#"


class Context(NamedTuple):
    """The words on one side of a number.

    Attributes:
        words: In lower case, the nearest first.
        is_prefix: Whether they precede the number.
    """

    words: tuple[str, ...]
    is_prefix: bool

    def truncate(self, word_count: int) -> Context:
        """Return the context of only the nearest `word_count` words."""
        return Context(self.words[:word_count], self.is_prefix)

    def to_phrase(self) -> str:
        """Return the stored and displayed form, such as `new balance #` or `# sent`."""
        words = [_NUMBER_PLACEHOLDER, *self.words]
        return " ".join(words[::-1] if self.is_prefix else words)

    @classmethod
    def from_phrase(cls, phrase: str) -> Self:
        """Restore the result of `to_phrase`."""
        words = phrase.split()
        is_prefix = words[-1] == _NUMBER_PLACEHOLDER
        return cls(tuple(words[-2::-1] if is_prefix else words[1:]), is_prefix)


class Candidates(NamedTuple):
    """Numbers in reading order, without those that have the shape of a code, a phone number, a date or a time.

    Attributes:
        text_indices: The text of each number, shape [candidate_count] like the other arrays.
        values: The parsed values.
        has_currency: Whether a currency is next to the number.
        has_separator: Whether it is written with digit grouping or decimals, and is too large to be a date or time.
        context_indices: Indices into `contexts`.
        contexts: The distinct contexts.
    """

    text_indices: np.ndarray
    values: np.ndarray
    has_currency: np.ndarray
    has_separator: np.ndarray
    context_indices: np.ndarray
    contexts: list[Context]


class _Affixes(NamedTuple):
    """The attributes of `Affix` for several numbers, with `words` as an index into the distinct contexts."""

    context_indices: np.ndarray
    max_word_length: np.ndarray
    currency: np.ndarray
    factor: np.ndarray
    is_code: np.ndarray
    is_date: np.ndarray
    is_detached: np.ndarray


def find_candidates(texts: pa.Array) -> Candidates:
    """Return the candidate amounts of `texts`, which may have nulls."""
    part_lists = split_at_numbers(texts.fill_null(""))
    parts = part_lists.flatten()
    number_counts = np.diff(part_lists.offsets.to_numpy()) // 2
    text_indices = np.repeat(np.arange(len(texts)), number_counts)
    part_indices = 2 * np.arange(len(text_indices)) + text_indices + 1
    numbers = parts.take(part_indices)
    values = parse_standalone_amounts(numbers).to_numpy(zero_copy_only=False)

    # The text between two numbers can show that both are pieces of one code or of one phone number.
    has_next = np.append(np.diff(text_indices) == 0, False)[: len(numbers)]
    suffix_texts = parts.take(part_indices + 1)
    is_plain = pc.ascii_is_decimal(numbers).to_numpy(zero_copy_only=False)
    continues_code = has_next & pc.ascii_is_alpha(suffix_texts).to_numpy(zero_copy_only=False)
    continues_digits = has_next & is_plain & np.roll(is_plain, -1) & match_regex(suffix_texts, "^ $")
    continues_digits |= has_next & is_plain & match_regex(suffix_texts, r"^\) ?$")  # An area code.
    is_digit_group = continues_digits | np.roll(continues_digits, 1)
    is_valid = (values < _MAX_VALUE) & ~continues_code & ~np.roll(continues_code, 1)
    has_valid_next = has_next & np.roll(is_valid, -1)

    rows = np.flatnonzero(is_valid)
    numbers = numbers.take(rows)
    values = values[rows]
    suffix_texts = suffix_texts.take(rows)
    index_by_context: dict[Context, int] = {}
    prefix_texts = pc.utf8_slice_codeunits(parts.take(part_indices[rows] - 1), -_PREFIX_LENGTH)
    prefixes = _parse_affixes(prefix_texts, parse_prefix, index_by_context)
    suffixes = _parse_affixes(pc.utf8_slice_codeunits(suffix_texts, 0, _SUFFIX_LENGTH), parse_suffix, index_by_context)

    # In `card 1234 INR 500`, the currency belongs to the second number, unless another currency follows that one.
    has_suffix_currency = suffixes.currency != ""
    has_suffix_currency &= ~(
        has_valid_next[rows]
        & match_regex(suffix_texts, r"^[\s:(-]*[^\s,;]{1,5}[\s.]*$")
        & np.roll(prefixes.currency != "", -1)
        & ~np.roll(has_suffix_currency, -1)
    )
    has_currency = (prefixes.currency != "") | has_suffix_currency
    has_three_decimals = np.isin(prefixes.currency, _THREE_DECIMAL_CURRENCIES)
    has_three_decimals |= np.isin(suffixes.currency, _THREE_DECIMAL_CURRENCIES)
    if has_three_decimals.any():
        fractions = parse_standalone_amounts(numbers.filter(has_three_decimals), point_is_decimal=True)
        values[has_three_decimals] = fractions.to_numpy(zero_copy_only=False)

    is_in_date_range = (values <= _MAX_DAY_OR_MINUTE) | ((_YEAR_RANGE[0] <= values) & (values <= _YEAR_RANGE[1]))
    is_date = (prefixes.is_date | suffixes.is_date) & is_in_date_range
    is_identifier = is_digit_group[rows] | (values >= _MAX_VALUE_WITHOUT_CURRENCY) | match_regex(numbers, r"^0\d")
    # A single letter is too little evidence of a currency in `K7XYZ`.
    is_code = prefixes.is_code | (suffixes.is_code & ~_is_unambiguous_currency(prefixes.currency))
    is_candidate = ~is_code & (has_currency | ~(is_date | is_identifier))

    # `30 days overdue` says more than the `you are` before it.
    has_weak_prefix = prefixes.is_detached | (prefixes.max_word_length == 0)
    has_weak_prefix |= ~has_currency & (prefixes.max_word_length <= 3) & (suffixes.max_word_length > 3)
    uses_suffix = has_weak_prefix & (suffixes.max_word_length > 0)
    return Candidates(
        text_indices=text_indices[rows][is_candidate],
        values=(values * prefixes.factor * suffixes.factor)[is_candidate],
        has_currency=has_currency[is_candidate],
        has_separator=(~is_plain[rows] & (values > _MAX_DAY_OR_MINUTE))[is_candidate],
        context_indices=np.where(uses_suffix, suffixes.context_indices, prefixes.context_indices)[is_candidate],
        contexts=list(index_by_context),
    )


def _is_unambiguous_currency(currencies: np.ndarray) -> np.ndarray:
    return (np.strings.str_len(currencies) > 1) | ((currencies != "") & ~np.strings.isalpha(currencies))


def _parse_affixes(texts: pa.Array, parse: Callable[[str], Affix], index_by_context: dict[Context, int]) -> _Affixes:
    """Parse each distinct text once, and add new contexts to `index_by_context`."""
    encoded_texts = texts.dictionary_encode()
    affixes = [parse(text) for text in encoded_texts.dictionary.to_pylist()]
    contexts = [Context(affix.words, is_prefix=parse is parse_prefix) for affix in affixes]
    columns = _Affixes(
        context_indices=np.array([index_by_context.setdefault(key, len(index_by_context)) for key in contexts], int),
        max_word_length=np.array([max(map(measure_word, affix.words), default=0) for affix in affixes], int),
        currency=np.array([affix.currency for affix in affixes], str),
        factor=np.array([affix.factor for affix in affixes], float),
        is_code=np.array([affix.is_code for affix in affixes], bool),
        is_date=np.array([affix.is_date for affix in affixes], bool),
        is_detached=np.array([affix.is_detached for affix in affixes], bool),
    )
    indices = encoded_texts.indices.to_numpy()
    return _Affixes(*(column[indices] for column in columns))


def measure_word(word: str) -> int:
    """Return the length of `word` in UTF-8 bytes, which is more comparable across scripts than in characters."""
    return len(word.encode())
