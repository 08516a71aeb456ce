"""Format numbers and text for the HTML pages. The templates use these functions as Jinja filters."""

import math
import re
from collections.abc import Sequence

from markupsafe import Markup, escape

from autorisk.estimators.intervals import format_signed

MISSING_VALUE = "–"
_MAX_DECIMALS = 8


def format_number(value: float | None, format_spec: str = ".3f") -> str:
    """Format `value` with a Unicode minus sign, or as a dash if it is None or not finite."""
    if value is None or not math.isfinite(value):
        return MISSING_VALUE
    return format(value, format_spec).replace("-", "−")


def format_differences(values: Sequence[float | None], decimals: int = 3) -> list[str]:
    """Format `values` with signs and equal decimals, as the verdict does, so that rounding changes no sign."""
    formatted = iter(format_signed(*(value for value in values if value is not None), decimals=decimals))
    return [MISSING_VALUE if value is None else next(formatted).replace("-", "−") for value in values]


def format_percent(value: float | None) -> str:
    """Format a fraction as a percentage with one decimal, or with two if it is below 1%."""
    return format_number(value, ".2%" if value and abs(value) < 0.01 else ".1%")


def format_integer(value: float | None) -> str:
    """Format `value` without decimals and with thousands separators."""
    return format_number(value, ",.0f")


def format_amount(value: float | None, sign: str = "") -> str:
    """Format `value` with at least three significant digits and no exponent. `sign` is as in a format spec."""
    exponent = math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 2
    decimal_count = min(max(2 - exponent, 0), _MAX_DECIMALS)
    return format_number(value, f"{sign},.{decimal_count}f")


def format_inline_code(text: str) -> Markup:
    """Escape `text` for HTML, and convert spans in backticks to `<code>` elements."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))
