"""Conversion of a source's rows to typed events, in file order."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.config import FieldSpec, SourceConfig
from autorisk.errors import InputError
from autorisk.io.list_explosion import ExplodedBatch, ListExploder
from autorisk.io.padded_dates import infer_padding_clock, mark_padded_dates
from autorisk.io.parsing.amounts import AmountParser
from autorisk.io.parsing.arrays import to_numpy_mask
from autorisk.io.parsing.casting import match_values, to_category, to_id, to_string
from autorisk.io.parsing.errors import raise_if_invalid
from autorisk.io.parsing.extraction import extract_matches
from autorisk.io.parsing.format_inference import FormatInference
from autorisk.io.parsing.nested import is_list_array, join_list_items
from autorisk.io.parsing.timestamps import TimestampKind, TimestampParser
from autorisk.io.readers.lookup import LookupTable
from autorisk.io.readers.row_batch import RowBatch
from autorisk.io.readers.table import TableReader
from autorisk.io.row_order import NEWEST_FIRST, infer_newest_first

TIME_KEYS = ("time", "known_at")  # The source settings that name a time column, and their output columns.
_INFERENCE_EVENT_COUNT = 2**19  # The first events of the training data determine the row direction and padded dates.
_MAX_STRING_BYTES = 2**20
_CATEGORY_LEVEL_SEPARATOR = " > "  # Joins the levels of a hierarchical category.
_SIGN_BY_TERM_KEY = {"plus": 1, "minus": -1}


class _ValueType(StrEnum):
    """The values of `Field.reads`: the type in which a field plugin receives its column."""

    CATEGORY = auto()
    TEXT = auto()
    NUMBER = auto()
    TIME = auto()


_ARROW_TYPES = {
    _ValueType.CATEGORY: pa.string(),
    _ValueType.TEXT: pa.string(),
    _ValueType.NUMBER: pa.float64(),
    _ValueType.TIME: pa.timestamp("us"),
}


class _InputColumn(NamedTuple):
    name: str
    value_type: _ValueType
    pattern: str | None = None  # The field's `extract` setting.


@dataclass
class InferredFormats:
    """The format options that were inferred from a source's rows, keyed by the output columns of `EventReader`.

    Attributes:
        formats: The decimal mark of each amount (also `f0.plus` and `f0.minus`), whether the day precedes the month in
            each time column, whether that column is a counter (`time.counter`), the clock time that pads its dates in
            microseconds (`time.padding`), and the row direction (`newest_first`).
        list_columns: The output columns whose input column has lists.
    """

    formats: dict[str, str | int] = field(default_factory=dict)
    list_columns: list[str] = field(default_factory=list)

    def to_state(self) -> dict[str, Any]:
        """Return the JSON-serializable stored form."""
        return {"formats": dict(self.formats), "list_columns": list(self.list_columns)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Restore the result of `to_state`."""
        return cls(formats=dict(state["formats"]), list_columns=list(state["list_columns"]))


def get_unique_output_columns(source: SourceConfig) -> list[str]:
    """Return the output column of `EventReader` for each column of the source's `unique` setting."""
    output_by_input = {source.user: "user"} | {getattr(source, key): key for key in TIME_KEYS}
    for index, spec in enumerate(source.fields.values()):
        if len(spec.columns) == 1 and not spec.extract:
            output_by_input[spec.column] = f"f{index}"
    return [output_by_input.get(column, f"u{index}") for index, column in enumerate(source.unique)]


class EventReader:
    """Iterates over a source's events as record batches with these output columns:

    - `user`: the user id.
    - `empty`: whether the row is only a placeholder for an empty list.
    - `snapshot`, for a snapshot source: an id that distinguishes the snapshots of one time.
    - `newest_first`, for an ordered source with times: whether the source is in reverse chronological order. It is
      null for the items of a list that share their row's time.
    - `time` and `known_at`, if configured: microseconds since 1970, with `time_precision` and `known_at_precision`.
    - `f0`, `f1`, ...: the fields, in config order.
    - `u0`, `u1`, ...: the columns of `unique` that no other output column provides.

    Attributes:
        table_reader: The reader of the source's rows.
        row_count: The number of rows read so far, before lists are exploded. It is the offset of the snapshot ids.
    """

    def __init__(
        self,
        name: str,
        source: SourceConfig,
        value_types: list[str],
        temporary_directory: Path | None,
        lookup: LookupTable | None = None,
    ) -> None:
        """Open the source.

        Args:
            name: The source's name in the config.
            source: The source's config.
            value_types: `Field.reads` of each field: "category", "text", "number" or "time".
            temporary_directory: The directory for decoded copies. Required for CSV, JSON and zip files.
            lookup: A preloaded table for `join`, as in `TableReader`.
        """
        self._config_key = f"sources.{name}"
        self._source = source
        self._spec_by_output = {f"f{index}": spec for index, spec in enumerate(source.fields.values())}
        self._input_by_output = self._map_outputs_to_inputs(value_types)
        primary_columns = [column.name for column in self._input_by_output.values()]
        field_columns = [column for spec in source.fields.values() for column in spec.columns]
        self._input_columns = list(dict.fromkeys([*primary_columns, *field_columns]))
        self.table_reader = TableReader(source, self._config_key, self._input_columns, temporary_directory, lookup)
        self.row_count = 0

        self._amount_parsers: dict[str, AmountParser] = {}
        self._timestamp_parsers: dict[str, TimestampParser] = {}
        for output, (column, value_type, pattern) in self._input_by_output.items():
            if value_type == _ValueType.NUMBER:
                self._amount_parsers[output] = self.table_reader.create_amount_parser(column, pattern)
                for key, term_column in _get_term_columns(self._spec_by_output[output]).items():
                    self._amount_parsers[f"{output}.{key}"] = self.table_reader.create_amount_parser(term_column)
            elif value_type == _ValueType.TIME:
                self._timestamp_parsers[output] = self.table_reader.create_timestamp_parser(column, "latest", pattern)

        self._is_time_ordered = bool(source.time and source.ordered and not source.snapshot)
        self._default_formats: InferredFormats | None = None
        self._time_formats: dict[str, str | int] = {}  # The row direction and the padding clocks.
        self._list_exploder = ListExploder(
            source,
            self._config_key,
            self._input_columns,
            text_columns=self._get_input_columns(_ValueType.TEXT),
            category_columns=self._get_input_columns(_ValueType.CATEGORY),
            number_columns=self._get_input_columns(_ValueType.NUMBER),
        )
        # By output column: the negative minus the positive values of `minus`, and the matches of `negative_if`.
        self._minus_sign_balances: Counter[str] = Counter()
        self._negative_if_match_counts: Counter[str] = Counter()

    @cached_property
    def schema(self) -> pa.Schema:
        """The schema of the batches."""
        types = {"user": pa.string(), "empty": pa.bool_()}
        if self._source.snapshot:
            types["snapshot"] = pa.int64()
        if self._is_time_ordered:
            types[NEWEST_FIRST] = pa.bool_()
        for output, (_, value_type, _) in self._input_by_output.items():
            if output in TIME_KEYS:
                types[output] = pa.int64()
                types[f"{output}_precision"] = pa.int8()
            else:
                types[output] = _ARROW_TYPES[value_type]
        return pa.schema(types)

    @property
    def timestamp_kinds(self) -> dict[str, TimestampKind | None]:
        """The kinds of the `time` and `known_at` values read so far, by dotted config key."""
        return {
            f"{self._config_key}.{key}": self._timestamp_parsers[key].timestamp_kind
            for key in TIME_KEYS
            if key in self._timestamp_parsers
        }

    @property
    def inferred_formats(self) -> InferredFormats:
        """The format options that the config or the rows read so far determine."""
        formats = {output: inference.value for output, inference in self._get_format_inferences().items()}
        for output, parser in self._timestamp_parsers.items():
            if parser.timestamp_kind == TimestampKind.COUNTER:
                formats[f"{output}.counter"] = True
        formats |= self._time_formats
        list_columns = self._list_exploder.list_columns
        return InferredFormats(
            formats={key: value for key, value in formats.items() if value is not None},
            list_columns=[output for output, column in self._input_by_output.items() if column.name in list_columns],
        )

    def set_default_formats(self, defaults: InferredFormats) -> None:
        """Read new data with the formats inferred in training, so that no value depends on the other users' rows."""
        self._default_formats = defaults
        self._time_formats = {
            key: value for key, value in defaults.formats.items() if key == NEWEST_FIRST or key.endswith(".padding")
        }
        for output, inference in self._get_format_inferences().items():
            if output in defaults.formats:
                inference.default = defaults.formats[output]
        for amount_parser in self._amount_parsers.values():
            amount_parser.is_new_data = True
        for output, parser in self._timestamp_parsers.items():
            parser.expects_counter = f"{output}.counter" in defaults.formats
        self._list_exploder.default_list_columns = {
            column.name for output, column in self._input_by_output.items() if output in defaults.list_columns
        }

    def validate_debit_settings(self) -> None:
        """Raise if `minus` or `negative_if` left the debits positive. Call it after reading a full training table."""
        for name, (output, spec) in zip(self._source.fields, self._spec_by_output.items(), strict=True):
            config_key = f"{self._config_key}.fields.{name}"
            if self._minus_sign_balances[output] > 0:
                raise InputError(f"{config_key}.minus: most of {spec.minus!r} is negative already; name it as `plus`")
            if spec.negative_if and self.row_count and not self._negative_if_match_counts[output]:
                raise InputError(f"{config_key}.negative_if: matches no row; check the spelling of its values")

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        batches = (
            self._build_events(exploded)
            for batch in self.table_reader.read(self._input_columns)
            for exploded in self._list_exploder.explode(batch)
        )
        first_batches = self._infer_time_formats(batches) if self._source.time and not self._default_formats else []
        return map(self._apply_time_formats, chain(first_batches, batches))

    def _infer_time_formats(self, batches: Iterator[pa.RecordBatch]) -> list[pa.RecordBatch]:
        """Infer the row direction and the padding clocks from the first of `batches`, and return those consumed."""
        first_batches = []
        event_count = 0
        for batch in batches:
            first_batches.append(batch)
            event_count += len(batch)
            if event_count >= _INFERENCE_EVENT_COUNT:
                break
        events = pa.Table.from_batches(first_batches, self.schema)
        formats: dict[str, int | None] = {}
        if self._is_time_ordered:
            configured_value = self._source.newest_first
            formats[NEWEST_FIRST] = infer_newest_first(events) if configured_value is None else configured_value
        for key in TIME_KEYS:
            if key in self._timestamp_parsers and self._timestamp_parsers[key].timestamp_kind != TimestampKind.COUNTER:
                formats[f"{key}.padding"] = infer_padding_clock(events, key)
        self._time_formats = {key: value for key, value in formats.items() if value is not None}
        return first_batches

    def _apply_time_formats(self, events: pa.RecordBatch) -> pa.RecordBatch:
        is_newest_first = self._source.newest_first
        if is_newest_first is None:
            is_newest_first = bool(self._time_formats.get(NEWEST_FIRST))
        if self._is_time_ordered and is_newest_first:
            column_index = events.schema.get_field_index(NEWEST_FIRST)
            events = events.set_column(column_index, NEWEST_FIRST, pc.invert(events[NEWEST_FIRST]))
        for key in TIME_KEYS:
            if key in self._timestamp_parsers and f"{key}.padding" in self._time_formats:
                is_naive = self._timestamp_parsers[key].timestamp_kind == TimestampKind.NAIVE
                padding_clock = int(self._time_formats[f"{key}.padding"])
                events = mark_padded_dates(events, key, padding_clock, bool(self._source.timezone), is_naive)
        return events

    def _map_outputs_to_inputs(self, value_types: list[str]) -> dict[str, _InputColumn]:
        inputs = {}
        for key in TIME_KEYS:
            if column := getattr(self._source, key):
                inputs[key] = _InputColumn(column, _ValueType.TIME)
        for (output, spec), value_type in zip(self._spec_by_output.items(), value_types, strict=True):
            if len(spec.columns) > 1 and value_type != _ValueType.NUMBER:
                raise InputError(
                    f"{self._config_key}.fields: `plus`, `minus` and `negative_if` are for amounts; remove them"
                )
            inputs[output] = _InputColumn(spec.column, _ValueType(value_type), spec.extract)
        for output, column in zip(get_unique_output_columns(self._source), self._source.unique, strict=True):
            if output != "user":
                inputs.setdefault(output, _InputColumn(column, _ValueType.CATEGORY))
        return inputs

    def _get_input_columns(self, value_type: _ValueType) -> set[str]:
        """Return the columns that are read as `value_type`. A column that a value is extracted from is text."""
        return {
            column.name
            for column in self._input_by_output.values()
            if (_ValueType.TEXT if column.pattern else column.value_type) == value_type
        }

    def _get_format_inferences(self) -> dict[str, FormatInference[Any]]:
        parsers: dict[str, AmountParser | TimestampParser] = {**self._amount_parsers, **self._timestamp_parsers}
        return {output: parser.format_inference for output, parser in parsers.items()}

    def _build_events(self, exploded: ExplodedBatch) -> pa.RecordBatch:
        rows, events, parent_indices, is_placeholder, exploded_columns = exploded
        with rows.open_column(self._source.user) as values:
            message = f"; every row needs its user, or {_format_skip_hint(self._source.user)}"
            raise_if_invalid(values.is_null(), values, message)
            user_ids = to_id(values)
        columns = {"user": user_ids.take(parent_indices) if exploded_columns else user_ids, "empty": is_placeholder}
        if self._source.snapshot:
            # Each row of lists is its own snapshot. Without lists, all rows of one time form a single snapshot.
            columns["snapshot"] = self.row_count + parent_indices if exploded_columns else np.zeros_like(parent_indices)
        self.row_count += rows.row_count

        for output, (column, value_type, pattern) in self._input_by_output.items():
            with events.open_column(column) as raw_values:
                values = extract_matches(raw_values, pattern, is_amount=value_type == _ValueType.NUMBER)
                if output in TIME_KEYS:
                    columns |= self._parse_event_times(output, values, is_placeholder)
                elif value_type == _ValueType.TIME:
                    columns[output] = self._parse_time_field(output, values)
                elif value_type == _ValueType.NUMBER:
                    columns[output] = self._parse_amounts(output, values, events)
                else:
                    columns[output] = _parse_strings(values, value_type)

        if self._is_time_ordered:
            # Items that share their row's time keep the order of their list.
            keeps_list_order = exploded_columns and self._source.time not in exploded_columns
            columns[NEWEST_FIRST] = pa.repeat(pa.scalar(None if keeps_list_order else False, "bool"), events.row_count)
        return pa.record_batch(columns, self.schema)

    def _parse_event_times(self, key: str, values: pa.Array, is_placeholder: np.ndarray) -> dict[str, pa.Array]:
        """Return the two output columns for one of `TIME_KEYS`. Only a placeholder may have a null time."""
        timestamps = self._timestamp_parsers[key].parse(values)
        if values.null_count:
            reason = "an event needs its time" if key == "time" else "`known_at` must say when each row reached you"
            message = f"; {reason}, or {_format_skip_hint(self._input_by_output[key].name)}"
            raise_if_invalid(to_numpy_mask(values.is_null()) & ~is_placeholder, values, message)
        return {key: timestamps["instant"], f"{key}_precision": timestamps["precision"]}

    def _parse_time_field(self, output: str, values: pa.Array) -> pa.Array:
        parser = self._timestamp_parsers[output]
        parser.zero_is_missing = TimestampKind.COUNTER not in self.timestamp_kinds.values()
        return parser.parse(values)["instant"].cast(pa.timestamp("us"))

    def _parse_amounts(self, output: str, values: pa.Array, events: RowBatch) -> pa.Array:
        """Parse a field, and apply its `plus`, `minus` and `negative_if`. A sum is null only if all its terms are."""
        spec = self._spec_by_output[output]
        point_is_decimal = events.reader.point_is_decimal
        amounts = self._amount_parsers[output].parse(values, point_is_decimal)
        for key, column in _get_term_columns(spec).items():
            with events.open_column(column) as term_values:
                term = self._amount_parsers[f"{output}.{key}"].parse(term_values, point_is_decimal)
            if key == "minus":
                self._minus_sign_balances[output] += pc.less(term, 0).true_count - pc.greater(term, 0).true_count
            signed_term = pc.multiply(term, _SIGN_BY_TERM_KEY[key])
            amounts = pc.coalesce(pc.add(amounts, signed_term), amounts, signed_term)
        for column, debit_values in spec.negative_if.items():
            with events.open_column(column) as indicators:
                is_debit = match_values(indicators, debit_values)
            self._negative_if_match_counts[output] += int(is_debit.sum())
            amounts = pc.if_else(is_debit, pc.negate(pc.abs(amounts)), amounts)
        return amounts


def _get_term_columns(spec: FieldSpec) -> dict[str, str]:
    """Return the columns that are added to or subtracted from an amount, by the key `plus` or `minus`."""
    return {key: getattr(spec, key) for key in _SIGN_BY_TERM_KEY if getattr(spec, key)}


def _parse_strings(values: pa.Array, value_type: _ValueType) -> pa.Array:
    """Convert a text or category column to strings. Each list that was not exploded is joined into one string."""
    is_text = value_type == _ValueType.TEXT
    if is_list_array(values):
        values = join_list_items(values, " " if is_text else _CATEGORY_LEVEL_SEPARATOR)
    strings = to_string(values) if is_text else to_category(values)
    if strings.nbytes > _MAX_STRING_BYTES:
        is_too_long = pc.greater(pc.binary_length(strings), _MAX_STRING_BYTES)
        raise_if_invalid(is_too_long, strings, "over 1 MB long; shorten it")
    return strings


def _format_skip_hint(column: str) -> str:
    return f'drop such rows with `skip: {{{column}: ""}}`'
