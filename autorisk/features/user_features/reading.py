"""Read columns of the samples table into matrices, following their fitted specs."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.clock import MICROSECONDS_PER_DAY
from autorisk.config import SamplesConfig
from autorisk.data.samples import iter_sample_rows, open_sample_table
from autorisk.errors import InputError
from autorisk.features.user_features.specs import (
    CodedNumberSpec,
    ColumnSpec,
    ColumnSpecs,
    DecimalMarks,
    UserFeatureSpecs,
    is_numeric,
    restore_numeric_codes,
)
from autorisk.io.parsing.amounts import AmountParser
from autorisk.io.parsing.arrays import is_string_array, to_numpy_mask
from autorisk.io.parsing.casting import to_category, to_lowercase_category, to_string
from autorisk.io.readers.row_batch import RowBatch
from autorisk.utils.hashing import hash_json

RAW_TEXT_INPUT = "raw_text"  # The key of the matrix that holds all columns as unparsed text.
MISSING_NUMBER_STRINGS = pa.array([".", "-", "--", "?", "nan", "na", "<na>", "n/a", "#n/a", "none", "null"])


def read_user_features(
    samples: SamplesConfig | None, specs: UserFeatureSpecs, default_marks: DecimalMarks, include_raw_text: bool = False
) -> tuple[dict[str, np.ndarray], DecimalMarks]:
    """Read the columns of all roles in one pass over the table.

    Args:
        samples: The samples table. It may be None only if `specs` is empty.
        specs: The fitted specs of each role.
        default_marks: The decimal marks to assume for columns whose values are ambiguous.
        include_raw_text: Whether to add `RAW_TEXT_INPUT`, a string matrix with one column for each table column.

    Returns:
        The matrix of each role, and the inferred decimal marks. See `read_column_matrix`.
    """
    if not specs:
        return {}, {}
    if not samples or samples.every:
        raise InputError(
            f"samples: there is no samples table, and this method needs its {' and '.join(specs)}; "
            "give samples with those columns, or choose a method on events alone, such as vectors_logistic"
        )
    role_matrices, decimal_marks = _read_matrices(samples, list(specs.values()), default_marks)
    matrices = dict(zip(specs, role_matrices, strict=True))
    if include_raw_text:
        columns = read_raw_text(samples, [name for role_specs in specs.values() for name in role_specs])
        matrices[RAW_TEXT_INPUT] = np.column_stack([column.fill_null("(missing)").to_numpy() for column in columns])
    return matrices, decimal_marks


def read_column_matrix(
    samples: SamplesConfig, specs: ColumnSpecs, default_marks: DecimalMarks
) -> tuple[np.ndarray, DecimalMarks]:
    """Read and encode the columns of `specs`, assuming `default_marks` where the decimal mark is ambiguous.

    Returns:
        A float64 matrix with one row for each sample and the layout of `get_column_slices`, and the decimal marks
        that the values imply. A number is NaN where it is missing or a special value.
    """
    [matrix], decimal_marks = _read_matrices(samples, [specs], default_marks)
    return matrix, decimal_marks


def read_raw_text(
    samples: SamplesConfig, names: list[str], preprocess: Callable[[pa.Array], pa.Array] | None = None
) -> list[pa.ChunkedArray]:
    """Return the columns `names` as unparsed strings. `preprocess` is applied to each chunk before the cast."""
    chunks = defaultdict(list)
    with open_sample_table(samples, names) as table:
        for batch in iter_sample_rows(table, samples, names):
            for name in set(names):
                with batch.open_column(name) as values:
                    chunks[name].append(to_string(preprocess(values) if preprocess else values))
    return [pa.chunked_array(chunks[name]) for name in names]


def decode_column(block: np.ndarray, spec: ColumnSpec, raw_text: pa.ChunkedArray) -> list[float | str | None]:
    """Return each row of an encoded block for display: a number, the text of a code or category, or None."""
    if not is_numeric(spec):
        return to_category(raw_text.combine_chunks()).to_pylist()
    numbers = restore_numeric_codes(block, spec)
    text_codes = np.where(block[:, 1:].any(axis=1), raw_text.to_numpy(), None)
    return np.where(np.isnan(numbers), text_codes, numbers).tolist()


def strip_unit(texts: pa.Array, unit: str) -> pa.Array:
    """Remove the suffix `unit`, and the whitespace before it, from the strings that have it."""
    stripped = pc.utf8_rtrim_whitespace(pc.utf8_slice_codeunits(texts, 0, -len(unit)))
    return pc.if_else(pc.ends_with(texts, unit), stripped, texts)


def _read_matrices(
    samples: SamplesConfig, spec_groups: list[ColumnSpecs], default_marks: DecimalMarks
) -> tuple[list[np.ndarray], DecimalMarks]:
    """Return one matrix for each of `spec_groups`, and the inferred decimal marks."""
    names = [name for specs in spec_groups for name in specs]
    with open_sample_table(samples, names) as table:
        parsers = {name: table.create_amount_parser(name) for name in names}
        for name, parser in parsers.items():
            parser.format_inference.default = default_marks.get(name)
        batch_matrices = [
            [_encode_batch(batch, specs, parsers) for specs in spec_groups]
            for batch in iter_sample_rows(table, samples, names)
        ]
    decimal_marks = {name: mark for name, parser in parsers.items() if (mark := parser.format_inference.value)}
    return [np.concatenate(matrices) for matrices in zip(*batch_matrices, strict=True)], decimal_marks


def _encode_batch(batch: RowBatch, specs: ColumnSpecs, parsers: dict[str, AmountParser]) -> np.ndarray:
    blocks = []
    for name, spec in specs.items():
        with batch.open_column(name) as values:
            if isinstance(spec, list):
                blocks.append(_encode_one_hot(values, [*spec, hash_json(None)]))
            else:
                blocks += _encode_number(values, spec, parsers[name], batch.reader.point_is_decimal)
    return np.concatenate(blocks, axis=1, dtype=np.float64)


def _encode_number(
    values: pa.Array, spec: CodedNumberSpec | None, parser: AmountParser, point_is_decimal: bool
) -> list[np.ndarray]:
    """Return the number, and its text code and numeric code indicators, each of shape [row_count, width].

    A duration is converted to days.
    """
    if pa.types.is_duration(values.type):
        microseconds = values.cast(pa.duration("us"), safe=False).cast(pa.int64())
        values = pc.divide(microseconds.cast(pa.float64(), safe=False), MICROSECONDS_PER_DAY)
    is_text = is_string_array(values)
    if not spec and (not is_text or values.null_count == len(values)):  # The fast path for typical HTTP requests.
        return [parser.parse(values, point_is_decimal).to_numpy(zero_copy_only=False)[:, None]]

    spec = spec or CodedNumberSpec(text_codes=[], numeric_codes=[], unit="")
    if is_text and spec["text_codes"]:
        text_code_indicators = _encode_one_hot(values, spec["text_codes"])
    else:
        text_code_indicators = np.zeros((len(values), len(spec["text_codes"])), bool)
    if is_text:
        is_missing = to_numpy_mask(pc.is_in(pc.ascii_lower(values), MISSING_NUMBER_STRINGS))
        values = pc.if_else(text_code_indicators.any(axis=1) | is_missing, None, values)
        if spec["unit"]:
            values = strip_unit(values, spec["unit"])
    numbers = parser.parse(values, point_is_decimal).to_numpy(zero_copy_only=False)[:, None]
    numeric_code_indicators = numbers == np.array(spec["numeric_codes"])
    numbers = np.where(numeric_code_indicators.any(axis=1, keepdims=True), np.nan, numbers)
    return [numbers, text_code_indicators, numeric_code_indicators]


def _encode_one_hot(values: pa.Array, digests: list[str]) -> np.ndarray:
    """Return a Boolean matrix [row_count, len(digests)] that compares the digest of each lowercased value."""
    encoded = to_lowercase_category(values).dictionary_encode(null_encoding="encode")
    distinct_digests = np.array([hash_json(value) for value in encoded.dictionary.to_pylist()])
    return (distinct_digests[:, None] == np.array(digests))[encoded.indices.to_numpy()]
