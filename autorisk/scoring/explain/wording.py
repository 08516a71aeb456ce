"""The user's own texts and groups for reason codes, and the formatting of the values that reasons quote."""

import os
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import yaml
from pydantic import model_validator

from autorisk.config.types import StringList
from autorisk.errors import InputError, suggest_name
from autorisk.features.aggregates import FeatureUnit
from autorisk.options import Options
from autorisk.utils.rounding import format_significant

_PLACEHOLDER_PATTERN = re.compile(r"\{(detail|value|usual)\}")
_SIGNIFICANT_DIGITS = 3
_TIME_UNITS_PER_DAY = {"day": 1, "hour": 24, "minute": 1440, "second": 86_400}


class ReasonText(NamedTuple):
    """The values of the placeholders `{detail}`, `{value}` and `{usual}`."""

    detail: str  # The default sentence.
    value: str  # The sample's value.
    reference_value: str


class ReasonTemplate(Options):
    """One entry of a wording: the text for a group of codes, which may be glob patterns."""

    codes: StringList
    text: str = "{detail}"

    @model_validator(mode="after")
    def _validate_placeholders(self) -> Self:
        unknown = re.search(r"\{\w*\}", _PLACEHOLDER_PATTERN.sub("", self.text))
        if unknown:
            raise ValueError(f"text has {unknown[0]}; use {{detail}}, {{value}} or {{usual}}")
        return self

    def render(self, reason_text: ReasonText) -> str:
        """Return `text` with its placeholders substituted."""
        # Inside a longer text the default sentence is a clause, without its full stop.
        detail = reason_text.detail if self.text.endswith("{detail}") else reason_text.detail.removesuffix(".")
        values = {"detail": detail, "value": reason_text.value, "usual": reason_text.reference_value}
        return _PLACEHOLDER_PATTERN.sub(lambda match: values[match[1]], self.text)


# Templates by output code.
type Wording = dict[str, ReasonTemplate]
# The path of a YAML file, or its content.
type WordingLike = str | os.PathLike[str] | Mapping[str, Any] | None


def load_wording(wording: WordingLike) -> Wording:
    """Parse a wording, in which each entry is `CODE: text` or `CODE: {codes: [...], text: ...}`."""
    entries: Any = wording or {}
    if isinstance(wording, str | os.PathLike):
        try:  # BaseLoader keeps a code such as 007 or `no` as a string.
            entries = yaml.load(Path(wording).read_text(encoding="utf-8-sig"), yaml.BaseLoader)
        except (OSError, UnicodeError, yaml.YAMLError) as error:
            raise InputError(f"wording: cannot read {wording} ({error!s:.200}); give a YAML file") from None
    if not isinstance(entries, Mapping):
        raise InputError(f"wording: expected a mapping, found {entries!r:.60}; write a line `CODE: text` for each code")
    templates = {}
    for code, entry in entries.items():
        settings = entry if isinstance(entry, Mapping) else {"text": entry}
        templates[str(code)] = ReasonTemplate.parse({"codes": [str(code)], **settings}, f"wording.{code}")
    return templates


def map_to_output_codes(codes: list[str], wording: Wording) -> dict[str, str]:
    """Map each of a scorer's `codes` to the code of its group in `wording`, or to itself if it is in none.

    Raises:
        InputError: A pattern matches no code, or a code is in two groups.
    """
    output_codes: dict[str, str] = {}
    for group, template in wording.items():
        for pattern in template.codes:
            matches = [pattern] if pattern in codes else [code for code in codes if fnmatchcase(code, pattern)]
            if not matches:
                raise InputError(f"wording.{group}: the scorer has no code {pattern!r}; {suggest_name(pattern, codes)}")
            for code in matches:
                assigned_group = output_codes.setdefault(code, group)
                if assigned_group != group:
                    raise InputError(
                        f"wording.{group}: {code!r} is already under {assigned_group!r}; put it in one group"
                    )
    return {code: output_codes.get(code, code) for code in codes}


def format_value(value: float, unit: FeatureUnit) -> str:
    """Format a value for a reason, to about three significant digits."""
    if np.isnan(value):
        return "missing"
    if unit == FeatureUnit.SHARE:
        is_extreme = 0 < min(value, 1 - value) < 0.01  # Without decimals it would read as none, or as all.
        return f"{value:.2%}" if is_extreme else f"{value:.0%}"
    if unit == FeatureUnit.DAYS:
        return _format_duration(value)
    return _format_number(value)


def _format_number(value: float) -> str:
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return format_significant(value + 0.0, _SIGNIFICANT_DIGITS)  # Adding 0.0 turns -0.0 into 0.0.


def _format_duration(days: float) -> str:
    """Format a duration in the largest unit of which it has at least one."""
    default_unit = "day" if days == 0 else "second"
    unit = next((name for name, per_day in _TIME_UNITS_PER_DAY.items() if abs(days) * per_day >= 1), default_unit)
    number = _format_number(days * _TIME_UNITS_PER_DAY[unit])
    return f"{number} {unit}" if number == "1" else f"{number} {unit}s"
