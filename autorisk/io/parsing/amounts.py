"""Parsing of monetary amounts with either decimal mark, digit grouping, a currency, and debit or credit indicators."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.io.parsing.arrays import has_match, is_string_array, replace_patterns, to_numpy_mask
from autorisk.io.parsing.casting import map_distinct
from autorisk.io.parsing.currencies import CURRENCY_CAPTURE_PATTERN, CURRENCY_PATTERN, get_currency_codes
from autorisk.io.parsing.errors import AmbiguousDecimalError, ParseError, raise_if_invalid
from autorisk.io.parsing.format_inference import ColumnScanner, FormatInference


def _build_indicator_pattern(abbreviations: str, letters: str) -> str:
    """Return a pattern for an amount with a debit or credit indicator. One of its three groups captures the amount.

    One of `abbreviations` may precede or follow the amount. One of `letters` is accepted only after two decimal
    digits, since `3D` is not an amount.
    """
    indicator = rf"\(?(?i:{abbreviations})\.?\)?"
    with_suffix = rf"(.*[^\pL\pZ(]|.*\d\pZ*\pL+\pZ)\pZ*{indicator}"
    with_prefix = rf"{indicator}\pZ+(.*\d.*)"
    with_letter = rf"(.*\d[.,]\d\d)\pZ*[{letters}]"
    return rf"^(?:{with_suffix}|{with_prefix}|{with_letter})$"


def _build_number_pattern(decimal_mark: str, group_separator: str) -> str:
    # Groups of two digits occur in the Indian numbering system.
    grouped_digits = rf"[1-9]\d{{0,2}}(?:\{group_separator}\d{{2,3}})*\{group_separator}\d{{3}}"
    return rf"^-?(?:(?:\d+|{grouped_digits})(?:\{decimal_mark}\d*)?|\{decimal_mark}\d+)(?:[eE][-+]?\d+)?$"


_DEBIT_PATTERN = _build_indicator_pattern("dr|db|dbt|dbit|deb|debit", "DS")  # S is the German "Soll".
_CREDIT_PATTERN = _build_indicator_pattern("cr|crd|crdt|cre|credit", "CH")  # H is the German "Haben".
_INDICATOR_PREFILTER_PATTERN = "(?i)d[rb]|deb|cr|[dsch]$"  # Much cheaper than the two patterns above.
_NUMBER_PATTERNS = {".": _build_number_pattern(".", ","), ",": _build_number_pattern(",", ".")}
_MISSING_AMOUNT_PATTERN = r"^(?i:nan|na|n/a|#n/a|none|null|[-−–—]{1,3})$"
_AMBIGUOUS_NUMBER_PATTERN = r"^-?[1-9]\d{0,2}[.,]\d{3}$"
_AMBIGUOUS_NUMBER_MESSAGE = 'which may be a fraction or thousands; set `decimal: "."` or `decimal: ","`'
_UNDECORATED_NUMBER_PATTERN = r"^-?[\d.,]+$"
_NUMBER_EXTRACTION_REPLACEMENTS = [
    (r"(\d)[\pZ'’](\d{3})", r"\1\2"),  # Spaces and apostrophes between digit groups.
    (r"(\d)[\pZ'’](\d{3})", r"\1\2"),  # Again, for the matches that overlap those of the first pass.
    ("[−–]", "-"),
    (rf"^([-+(]?)\pZ*{CURRENCY_PATTERN}\pZ*([-+(]?[\d.,])", r"\1\2"),
    (rf"([\d)]-?)\pZ*{CURRENCY_PATTERN}([-)]?)$", r"\1\2"),
    (r"^\((.+)\)$|^(.+)-$", r"-\1\2"),  # Accounting parentheses, or a trailing minus.
    (r"^(?:\+|(-))\pZ*", r"\1"),
]


class AmountParser:
    """Parses the batches of one column to float64, and validates that all of them follow the same format.

    Attributes:
        format_inference: The column's decimal mark.
        is_new_data: Whether the column is read for a trained model.
    """

    def __init__(self, scan_column: ColumnScanner, decimal_mark: str | None) -> None:
        """Initialize the parser.

        Args:
            scan_column: Reads the entire column, if a batch does not determine the decimal mark.
            decimal_mark: "." or ",", or None to infer it.
        """
        self.format_inference = FormatInference(_detect_decimal_mark, scan_column, decimal_mark)
        self.is_new_data = False
        self._first_currency_symbol: str | None = None
        self._candidate_currency_codes: set[str] = set()  # The codes that every symbol so far can denote.
        self._has_credit_indicator = False
        self._has_positive_without_indicator = False

    def parse(self, values: pa.Array, point_is_decimal: bool) -> pa.Array:
        """Convert a batch to float64, with null for a missing amount.

        Args:
            values: Strings or numbers, as `normalize_array` returns them.
            point_is_decimal: Whether `1.234` is a fraction if no other value determines the decimal mark.

        Raises:
            ParseError: If a value is malformed, ambiguous or infinite, or is inconsistent with the rest of the column.
        """
        if is_string_array(values):
            if values.null_count == len(values):
                return pa.nulls(len(values), pa.float64())
            amounts = self._parse_strings(values, point_is_decimal)
        elif pa.types.is_float64(values.type):
            amounts = values
        elif pa.types.is_temporal(values.type) or pa.types.is_nested(values.type):
            raise ParseError(0, f"holds {values.type}, which is not a number; give the field another `kind`")
        elif pa.types.is_decimal(values.type) or values.type == pa.float32():
            # Cast through strings, so that 0.1 gives the same float64 as it does in a CSV file.
            amounts = values.cast(pa.string()).cast(pa.float64(), safe=False)
        else:
            amounts = values.cast(pa.float64(), safe=False)
        if not pc.is_finite(amounts).false_count:
            return amounts
        raise_if_invalid(pc.is_inf(amounts), values, "which is infinite; correct it or leave it empty")
        return pc.if_else(pc.is_nan(amounts), None, amounts)

    def _parse_strings(self, strings: pa.Array, point_is_decimal: bool) -> pa.Array:
        has_decimal_point = self.format_inference.value == "." and not self.format_inference.contradicts_default
        if has_decimal_point and not self._has_credit_indicator:
            try:
                amounts = strings.cast(pa.float64())
            except pa.ArrowInvalid:
                pass  # Some values need the slow path.
            else:
                self._has_positive_without_indicator |= bool(pc.greater(amounts, 0).true_count)
                return amounts
        return map_distinct(lambda distinct: self._parse_formatted(distinct, point_is_decimal), strings)

    def _parse_formatted(self, strings: pa.Array, point_is_decimal: bool) -> pa.Array:
        stripped_strings = _strip_indicators(strings)
        numbers = _extract_numbers(stripped_strings)
        decimal_mark = self._resolve_decimal_mark(numbers, strings, point_is_decimal)
        is_infinite = pc.match_substring_regex(numbers, r"^-?(?i:inf|infinity)$")
        raise_if_invalid(is_infinite, strings, "which is infinite; correct it")
        raise_if_invalid(
            pc.invert(pc.match_substring_regex(numbers, _NUMBER_PATTERNS[decimal_mark])),
            strings,
            f"which is not a number with {decimal_mark!r} as its decimal mark; correct it or leave it empty",
        )
        amounts = _convert_numbers(numbers, group_separator="," if decimal_mark == "." else ".")
        self._validate_single_currency(stripped_strings, strings)
        return self._negate_debits(amounts, strings)

    def _resolve_decimal_mark(self, numbers: pa.Array, strings: pa.Array, point_is_decimal: bool) -> str:
        is_ambiguous = pc.match_substring_regex(numbers, _AMBIGUOUS_NUMBER_PATTERN)
        decimal_mark = self.format_inference.infer_value(strings, is_required=bool(is_ambiguous.true_count))
        if self.format_inference.contradicts_default:
            message = f"in a column with another decimal mark than the {self.format_inference.default!r} of training"
            raise_if_invalid(is_ambiguous, strings, f"{message}; set `decimal`, or write the amounts as in training")
        is_new_mark = self.is_new_data and not self.format_inference.is_configured and not self.format_inference.default
        if is_new_mark and point_is_decimal and decimal_mark == ",":  # Without the other rows, 1.234 is a fraction.
            has_ambiguous_point = pc.and_(is_ambiguous, pc.match_substring(numbers, "."))
            raise_if_invalid(has_ambiguous_point, strings, _AMBIGUOUS_NUMBER_MESSAGE, AmbiguousDecimalError)
        if decimal_mark is not None:
            return decimal_mark
        if point_is_decimal:
            is_ambiguous = pc.and_(is_ambiguous, pc.match_substring(numbers, ","))
        raise_if_invalid(is_ambiguous, strings, _AMBIGUOUS_NUMBER_MESSAGE, AmbiguousDecimalError)
        return "."

    def _negate_debits(self, amounts: pa.Array, strings: pa.Array) -> pa.Array:
        """Make debits negative. In a column with credit indicators, an amount without any indicator is ambiguous."""
        is_debit = is_credit = np.zeros(len(strings), bool)
        if has_match(strings, _INDICATOR_PREFILTER_PATTERN):
            is_debit = to_numpy_mask(pc.match_substring_regex(strings, _DEBIT_PATTERN))
            is_credit = to_numpy_mask(pc.match_substring_regex(strings, _CREDIT_PATTERN))
        lacks_indicator = to_numpy_mask(pc.greater(amounts, 0)) & ~is_debit & ~is_credit
        self._has_credit_indicator |= bool(is_credit.any())
        self._has_positive_without_indicator |= bool(lacks_indicator.any())
        if self._has_credit_indicator and self._has_positive_without_indicator:
            message = "in a column where some amounts are marked as credits and others not at all; mark the debits too"
            raise_if_invalid(lacks_indicator | is_credit, strings, message)
        return pc.if_else(is_debit, pc.negate(pc.abs(amounts)), amounts)

    def _validate_single_currency(self, stripped_strings: pa.Array, strings: pa.Array) -> None:
        """Raise if no currency code is consistent with all symbols in the column so far."""
        if _are_undecorated(stripped_strings):
            return
        # Replacing each number with 0 leaves few distinct strings to extract a symbol from.
        templates = pc.replace_substring_regex(_mask_missing_amounts(stripped_strings), r"\d[\d.,]*", "0")
        symbols = map_distinct(_extract_currency_symbols, templates)
        for symbol in pc.unique(symbols).drop_null().to_pylist():
            codes = get_currency_codes(symbol)
            if self._first_currency_symbol is None:
                self._first_currency_symbol = symbol
                self._candidate_currency_codes = set(codes)
            if self._candidate_currency_codes.isdisjoint(codes):
                hint = "convert the amounts to one currency, or give the currency its own column and field"
                message = f"in a column that also has {self._first_currency_symbol!r}; {hint}"
                raise_if_invalid(pc.equal(symbols, symbol), strings, message)
            self._candidate_currency_codes &= codes


def match_amounts(strings: pa.Array) -> pa.Array:
    """Return whether each string is an amount with either decimal mark, or null for a missing amount such as `-`."""
    numbers = _extract_numbers(_strip_indicators(strings))
    return pc.or_(*(pc.match_substring_regex(numbers, pattern) for pattern in _NUMBER_PATTERNS.values()))


def parse_standalone_amounts(numbers: pa.Array, point_is_decimal: bool = False) -> pa.Array:
    """Parse numbers that each have their own format, as in free text. One that is no amount, such as a date, is null.

    Args:
        numbers: Strings of digits and separators.
        point_is_decimal: Whether `1.234` is a fraction. Otherwise it is in thousands, as `1,234` always is.
    """
    numbers = replace_patterns(numbers, [(r"[ '’\x{a0}\x{2009}\x{202f}](\d{3})", r"\1")])
    amounts_by_mark = {}
    for decimal_mark, group_separator in [(".", ","), (",", ".")]:
        valid_numbers = pc.if_else(pc.match_substring_regex(numbers, _NUMBER_PATTERNS[decimal_mark]), numbers, None)
        amounts_by_mark[decimal_mark] = _convert_numbers(valid_numbers, group_separator)
    largest_amounts = pc.max_element_wise(*amounts_by_mark.values())
    return pc.coalesce(amounts_by_mark["."], largest_amounts) if point_is_decimal else largest_amounts


def _convert_numbers(numbers: pa.Array, group_separator: str) -> pa.Array:
    ungrouped_numbers = pc.replace_substring(numbers, group_separator, "")
    return pc.replace_substring(ungrouped_numbers, ",", ".").cast(pa.float64())


def _are_undecorated(strings: pa.Array) -> bool:
    """Return whether all strings have only digits, separators and a leading minus."""
    return not pc.match_substring_regex(strings, _UNDECORATED_NUMBER_PATTERN).false_count


def _strip_indicators(strings: pa.Array) -> pa.Array:
    if not has_match(strings, _INDICATOR_PREFILTER_PATTERN):
        return strings
    replacements = [(_DEBIT_PATTERN, r"\1\2\3"), (_CREDIT_PATTERN, r"\1\2\3")]
    return pc.utf8_trim_whitespace(replace_patterns(strings, replacements))


def _mask_missing_amounts(strings: pa.Array) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(strings, _MISSING_AMOUNT_PATTERN), None, strings)


def _extract_numbers(strings: pa.Array) -> pa.Array:
    """Remove currencies and spaces, and convert every notation of a negative number to a leading minus."""
    if _are_undecorated(strings):
        return strings
    return replace_patterns(_mask_missing_amounts(strings), _NUMBER_EXTRACTION_REPLACEMENTS)


def _extract_currency_symbols(strings: pa.Array) -> pa.Array:
    return pc.struct_field(pc.extract_regex(strings, CURRENCY_CAPTURE_PATTERN), "symbol")


def _detect_decimal_mark(strings: pa.Array) -> str | None:
    """Return the decimal mark of the first string that is valid with exactly one mark, or None."""
    numbers = _extract_numbers(_strip_indicators(strings))
    is_valid_with_point = to_numpy_mask(pc.match_substring_regex(numbers, _NUMBER_PATTERNS["."]))
    is_valid_with_comma = to_numpy_mask(pc.match_substring_regex(numbers, _NUMBER_PATTERNS[","]))
    is_unambiguous = is_valid_with_point != is_valid_with_comma
    if not is_unambiguous.any():
        return None
    return "." if is_valid_with_point[is_unambiguous.argmax()] else ","
