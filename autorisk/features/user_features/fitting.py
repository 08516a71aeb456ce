"""Select the user-supplied columns, and infer their types, units and special values."""

import re
from collections import Counter
from fnmatch import fnmatchcase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.config import Config, SamplesConfig
from autorisk.config.columns import normalize_column_name
from autorisk.data.samples import open_sample_table
from autorisk.errors import InputError, suggest_name
from autorisk.features.user_features.reading import (
    MISSING_NUMBER_STRINGS,
    read_column_matrix,
    read_raw_text,
    strip_unit,
)
from autorisk.features.user_features.specs import (
    CodedNumberSpec,
    ColumnSpec,
    ColumnSpecs,
    UserFeatureSpecs,
    get_column_slices,
)
from autorisk.io.parsing.amounts import match_amounts
from autorisk.io.parsing.arrays import to_numpy_mask
from autorisk.io.parsing.casting import to_lowercase_category
from autorisk.utils.hashing import hash_json
from autorisk.utils.k_anonymity import find_public_values

_NUMBER_WITH_UNIT_PATTERN = r"^[-+]?[\d.,]*\d ?(?P<unit>[^\d .,]\D{0,11})$"
_NUMBER_WITH_TEXT_PATTERN = r"^(?:\D{1,12} |[<>~≈]=?)?[-+]?[\d.,]*\d\D{0,12}$"
_IDENTIFIER_PATTERN = r"^[A-Za-z]+\d+$"
_SENTINEL_PATTERN = re.compile(r"-?(9{2,}|9{2,}[5-8]|8{3,})(\.9+|\.0)")  # Such as 999.0, 9998.0 or 888.0.
_MIN_DOMINANT_FRACTION = 0.9
_MAX_CATEGORY_VALUES = 50  # Also limits the text codes of a number.
_MIN_DISTINCT_NUMBERS = 10  # Needed to establish a numeric range or a unit.
_MIN_SENTINEL_ROWS = 3
_MAX_SENTINELS_PER_TAIL = 10
# The privacy rules depend on the column's name. Text codes are statuses, whatever the numbers measure.
_TEXT_CODE_COLUMN_NAME = "status"


def resolve_feature_names(config: Config) -> list[str]:
    """Expand `samples.features` to column names. A glob never matches a key, a target or a protected column.

    Raises:
        InputError: If a pattern names a forbidden column, or matches none.
    """
    samples = config.samples
    if not samples or not samples.features:
        return []
    target_columns = [name for target in samples.column_targets for name in (target.column, target.known_at)]
    key_columns = [samples.user, samples.id, samples.as_of, samples.group, config.split and config.split.column]
    forbidden = {normalize_column_name(name) for name in [*target_columns, *samples.protected, samples.weight] if name}
    explicit_only = {normalize_column_name(name) for name in [*key_columns, samples.baseline, samples.exposure] if name}
    excluded_from_globs = forbidden | explicit_only
    with open_sample_table(samples, samples.features) as table:
        columns = table.columns

    names = []
    for pattern in samples.features:
        normalized_pattern = normalize_column_name(pattern)
        if normalized_pattern in forbidden:
            raise InputError(f"samples.features: {pattern!r} is a target, its date or protected; remove it there")
        if normalized_pattern in map(normalize_column_name, columns):
            matches = [pattern]
        else:
            matches = [name for name in columns if fnmatchcase(normalize_column_name(name), normalized_pattern)]
        matches = [
            name for name in matches if name == pattern or normalize_column_name(name) not in excluded_from_globs
        ]
        if not matches:
            raise InputError(
                f"samples.features: no usable column matches {pattern!r}; {suggest_name(pattern, columns)}"
            )
        names += matches
    return list(dict.fromkeys(names))


def fit_user_features(config: Config, training_mask: np.ndarray) -> UserFeatureSpecs:
    """Apply `fit_column_specs` to the baseline and to the features of `config.samples`."""
    samples = config.samples
    assert samples
    names_by_role = {
        "baseline": [samples.baseline] if samples.baseline else [],
        "features": resolve_feature_names(config),
    }
    return {role: fit_column_specs(samples, names, training_mask) for role, names in names_by_role.items() if names}


def fit_column_specs(samples: SamplesConfig, names: list[str], training_mask: np.ndarray) -> ColumnSpecs:
    """Infer the spec of each column in `names`.

    All rows determine whether a column is numeric and which text codes it has, because every row must be parsable.
    Only the rows of `training_mask` determine a category's values and the numeric codes.
    """
    raw_columns = read_raw_text(samples, names, _nullify_numeric_dtype)
    user_ids = read_raw_text(samples, [samples.user])[0].combine_chunks()
    specs = {
        name: _infer_spec(name, raw_text.combine_chunks(), training_mask, user_ids)
        for name, raw_text in zip(names, raw_columns, strict=True)
    }
    numeric_specs = {name: spec for name, spec in specs.items() if not isinstance(spec, list)}
    if not numeric_specs:
        return specs

    matrix, _ = read_column_matrix(samples, {**numeric_specs}, {})
    column_slices = get_column_slices({**numeric_specs})
    for name, spec in numeric_specs.items():
        sentinels = _find_sentinels(matrix[training_mask, column_slices[name].start])
        if sentinels:
            specs[name] = CodedNumberSpec(
                text_codes=spec["text_codes"] if spec else [],
                numeric_codes=sentinels,
                unit=spec["unit"] if spec else "",
            )
    return specs


def _nullify_numeric_dtype(values: pa.Array) -> pa.Array:
    """Replace an array that already has a numeric or duration type by nulls, since it has no text to inspect."""
    dtype = values.type
    has_numeric_dtype = pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype)
    return pa.nulls(len(values), "string") if has_numeric_dtype or pa.types.is_duration(dtype) else values


def _infer_spec(name: str, raw_text: pa.Array, training_mask: np.ndarray, user_ids: pa.Array) -> ColumnSpec:
    """Infer a spec without numeric codes. A column is numeric if numbers dominate its rows or its distinct values."""
    value_counts = pc.value_counts(raw_text.drop_null())
    is_missing = pc.is_in(pc.utf8_lower(value_counts.field("values")), MISSING_NUMBER_STRINGS)
    value_counts = value_counts.filter(pc.invert(is_missing))
    texts = value_counts.field("values")
    row_counts = value_counts.field("counts").to_numpy()
    is_number = _match_numbers(texts)
    if is_number.all():
        return None

    unit = _infer_unit(texts.filter(~is_number))
    if unit and is_number.sum() > _MIN_DISTINCT_NUMBERS:
        raise InputError(
            f"samples: column {name!r} has numbers with {unit!r} and numbers without, such as "
            f"{texts.filter(is_number)[0].as_py()!r}, which may be on another scale; use one format for all values"
        )
    if unit:
        is_number |= _match_numbers(strip_unit(texts, unit))

    # Many unparsable numbers make the column numeric, so that parsing reports the offending row. As a category they
    # would silently lose their order.
    number_like_count = to_numpy_mask(pc.match_substring_regex(texts, _NUMBER_WITH_TEXT_PATTERN)).sum()
    looks_numeric = number_like_count > max(_MAX_CATEGORY_VALUES, len(texts) / 2)
    non_number_count = (~is_number).sum()
    dominates_values = is_number.sum() > non_number_count and non_number_count <= _MAX_CATEGORY_VALUES
    dominates_rows = row_counts[is_number].sum() >= _MIN_DOMINANT_FRACTION * row_counts.sum()
    if not (looks_numeric or dominates_values or dominates_rows):
        return _hash_top_values(name, raw_text.filter(training_mask), user_ids.filter(training_mask))

    is_text_code = to_numpy_mask(pc.is_in(raw_text, texts.filter(~is_number)))
    text_codes = _hash_top_values(_TEXT_CODE_COLUMN_NAME, pc.if_else(is_text_code, raw_text, None), user_ids)
    return CodedNumberSpec(text_codes=text_codes, numeric_codes=[], unit=unit) if text_codes or unit else None


def _match_numbers(texts: pa.Array) -> np.ndarray:
    # "SKU123" is an identifier, although the amount parser would read it as 123 in the currency SKU.
    is_identifier = to_numpy_mask(pc.match_substring_regex(texts, _IDENTIFIER_PATTERN))
    return to_numpy_mask(match_amounts(texts).fill_null(True)) & ~is_identifier


def _infer_unit(texts: pa.Array) -> str:
    """Return the suffix, such as "%" or "days", that nearly all of many distinct numbers share, or else ""."""
    units = pc.extract_regex(texts, _NUMBER_WITH_UNIT_PATTERN).drop_null().field("unit")
    if not len(units):
        return ""
    [(unit, count)] = Counter(units.to_pylist()).most_common(1)
    return unit if count > max(_MIN_DISTINCT_NUMBERS, _MIN_DOMINANT_FRACTION * len(units)) else ""


def _hash_top_values(column_name: str, raw_text: pa.Array, user_ids: pa.Array) -> list[str]:
    """Return the digests of the values with the most users.

    A digest can be reversed by guessing, so values that may identify a person are excluded.
    """
    rows = pa.table({"value": to_lowercase_category(raw_text), "raw_text": raw_text, "user": user_ids}).drop_null()
    values = rows.group_by("value").aggregate([("user", "count_distinct"), ("raw_text", "min")])
    distinct_user_ids = pc.unique(user_ids)
    is_public = find_public_values(
        column_name,
        values["raw_text_min"].combine_chunks(),
        values["user_count_distinct"].to_numpy(),
        len(distinct_user_ids),
        distinct_user_ids,
    )
    ranked = values.filter(is_public).sort_by([("user_count_distinct", "descending"), ("value", "ascending")])
    return [hash_json(value) for value in ranked["value"][:_MAX_CATEGORY_VALUES].to_pylist()]


def _find_sentinels(numbers: np.ndarray) -> list[float]:
    """Return the repeated values that lie outside the regular range, such as 9999 or -1 beside scores of 300 to 850."""
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    upper_count = 0
    for size in range(1, min(_MAX_SENTINELS_PER_TAIL, len(values) - _MIN_DISTINCT_NUMBERS) + 1):
        if counts[-size] >= _MIN_SENTINEL_ROWS and _are_upper_sentinels(values[-size:], values[:-size]):
            upper_count = size
    remaining = values[: len(values) - upper_count]
    lower_count = 0
    for size in range(1, min(_MAX_SENTINELS_PER_TAIL, len(remaining) - _MIN_DISTINCT_NUMBERS) + 1):
        if counts[:size].mean() >= _MIN_SENTINEL_ROWS and _are_lower_sentinels(remaining[:size], remaining[size:]):
            lower_count = size
    return [*values[:lower_count].tolist(), *values[len(remaining) :].tolist()]


def _are_upper_sentinels(candidates: np.ndarray, regular_values: np.ndarray) -> bool:
    """Amounts have long upper tails of round numbers, so require a very wide gap, or a gap and `_SENTINEL_PATTERN`."""
    gap = candidates[0] - regular_values[-1]
    if gap > 3 * (regular_values[-1] - regular_values[0]):
        return True
    is_separated = gap > 3 * np.median(np.diff(regular_values))
    return is_separated and all(_SENTINEL_PATTERN.fullmatch(str(value)) for value in candidates.tolist())


def _are_lower_sentinels(candidates: np.ndarray, regular_values: np.ndarray) -> bool:
    """Below a non-negative range, require negative integers or a gap wider than the interquartile range."""
    if regular_values[0] < 0:
        return _are_upper_sentinels(-candidates[::-1], -regular_values[::-1])
    gap = regular_values[0] - candidates[-1]
    lower_quartile, upper_quartile = np.quantile(regular_values, [0.25, 0.75])
    are_negative_integers = candidates[-1] < 0 and bool((candidates % 1 == 0).all())
    return gap > upper_quartile - lower_quartile or are_negative_integers
