"""The schema: the fitted fields and read options of each source. All events are encoded through it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from autorisk.batch import ArrayCodes
from autorisk.clock import compute_known_times, get_arrow_timezone
from autorisk.config import SourceConfig
from autorisk.config.durations import to_microseconds
from autorisk.data.text_amounts.extractor import AmountExtractor
from autorisk.errors import InputError
from autorisk.io.event_reader import TIME_KEYS, InferredFormats
from autorisk.io.parsing.timestamps import TimestampKind
from autorisk.plugins import Field
from autorisk.registry import FIELDS

EVENT_TIME_FIELD = "(event time)"


@dataclass
class FittedField:
    """A field plugin with its fitted state.

    Attributes:
        name: The field's name in the config.
        kind: The plugin's name in the registry.
        settings: The plugin's settings, as JSON values.
        state: The result of `Field.fit`.
        is_identifying: Whether the value is nearly constant for a user and varies between users.
        unk_rate: The fraction of `[UNK]` tokens in the training events, or None without a vocabulary.
        marginal_token_rate: The fraction of training events whose value has exactly the minimum number of users. Such
            a value would be `[UNK]` without its own user, so new users have this much more `[UNK]` even without drift.
        plugin: The plugin, restored from `state`.
    """

    name: str
    kind: str
    settings: dict[str, Any]
    state: dict[str, Any]
    is_identifying: bool = False
    unk_rate: float | None = None
    marginal_token_rate: float = 0.0

    def __post_init__(self) -> None:
        self.plugin = _create_field(self.name, self.kind, self.settings, f"field {self.name!r}")
        self.plugin.restore(self.state)

    @property
    def file_keys(self) -> list[str]:
        """The keys of `state` whose values are file paths."""
        return [key for key, value in self.state.items() if isinstance(value, Path)]


@dataclass(frozen=True)
class SourceReadOptions:
    """How a source was read in training. New data is read the same way.

    Attributes:
        has_time: Whether the source has a `time` column.
        has_known_at: Whether it has a `known_at` column.
        ordered, snapshot, static, lookback, timezone, include_as_of: The source's config keys of these names.
        timestamp_kind: The kind of the `time` column.
        inferred_formats: The formats that the training data showed, which apply where new data is ambiguous.
    """

    has_time: bool
    has_known_at: bool
    ordered: bool
    snapshot: bool
    static: bool
    lookback: str | None
    timezone: str | None
    timestamp_kind: TimestampKind | None = None
    inferred_formats: InferredFormats = field(default_factory=InferredFormats)
    include_as_of: bool = False

    @classmethod
    def from_source(
        cls,
        source: SourceConfig,
        timestamp_kind: TimestampKind | None = None,
        inferred_formats: InferredFormats | None = None,
    ) -> Self:
        """Combine a source's config with what reading its training data showed."""
        return cls(
            has_time=bool(source.time),
            has_known_at=bool(source.known_at),
            ordered=source.ordered,
            snapshot=source.snapshot,
            static=source.static,
            lookback=source.lookback,
            timezone=source.timezone,
            timestamp_kind=timestamp_kind,
            inferred_formats=inferred_formats or InferredFormats(),
            include_as_of=source.include_as_of,
        )

    @property
    def is_on_timeline(self) -> bool:
        """Whether the events are merged by time with those of other sources."""
        return self.has_time and self.ordered

    @property
    def lookback_microseconds(self) -> int | None:
        """The maximum age of a visible event, or None if there is no limit."""
        return to_microseconds(self.lookback) if self.lookback else None

    def compute_known_times(self, events: pa.RecordBatch) -> np.ndarray:
        """Return each event's known time, which `get_visible_mask` compares with a cutoff."""
        known_times = [
            compute_known_times(events[key].to_numpy(), events[f"{key}_precision"].to_numpy(), self.timezone)
            for key in TIME_KEYS
            if key in events.schema.names
        ]
        return np.maximum.reduce(known_times)

    def get_visible_mask(self, times: np.ndarray, known_times: np.ndarray, cutoff_times: np.ndarray) -> np.ndarray:
        """Return whether each event is visible at its cutoff. The arguments are broadcast against each other."""
        if not self.include_as_of:
            return known_times < cutoff_times
        is_known = known_times <= cutoff_times
        return is_known if self.has_known_at else is_known | (times == cutoff_times)


@dataclass
class FittedSource:
    """One source of the schema.

    Attributes:
        name: The source's name in the config.
        read_options: How the source is read.
        fields: The config's fields in order, the fields of `amount_extractors`, and the event time if there is one.
        first_training_time: The time of the first training event, in microseconds since 1970.
        last_training_time: The time of the last training event.
        amount_extractors: One for each text field in which training found amounts.
    """

    name: str
    read_options: SourceReadOptions
    fields: list[FittedField]
    first_training_time: int | None = None
    last_training_time: int | None = None
    amount_extractors: list[AmountExtractor] = field(default_factory=list)

    @property
    def declared_fields(self) -> list[FittedField]:
        """The fields that have a column of values: all but the event time."""
        return self.fields[:-1] if self.read_options.has_time else self.fields

    @property
    def input_fields(self) -> list[FittedField]:
        """The fields that the config names, which excludes the amounts that are extracted from text."""
        derived_count = sum(len(extractor.field_names) for extractor in self.amount_extractors)
        return self.declared_fields[: len(self.declared_fields) - derived_count]

    def add_derived_columns(self, events: pa.RecordBatch) -> pa.RecordBatch:
        """Append the columns of the amounts in text to a batch that has the columns of `input_fields`."""
        column_names = {fitted.name: f"f{field_index}" for field_index, fitted in enumerate(self.fields)}
        for extractor in self.amount_extractors:
            columns = extractor.extract_amounts(events[column_names[extractor.text_field]])
            for field_name, amounts in zip(extractor.field_names, columns, strict=True):
                events = events.append_column(column_names[field_name], amounts)
        return events

    def encode(self, events: pa.RecordBatch) -> list[ArrayCodes]:
        """Return the codes of each of `fields` for a result of `add_derived_columns`."""
        columns = [events[f"f{field_index}"] for field_index in range(len(self.declared_fields))]
        if self.read_options.has_time:
            columns.append(events["time"])
        timezone = self.read_options.timezone
        timestamp_type = pa.timestamp("us", timezone and get_arrow_timezone(timezone))
        return [
            fitted.plugin.encode_arrays(values.cast(timestamp_type) if fitted.plugin.reads == "time" else values)
            for fitted, values in zip(self.fields, columns, strict=True)
        ]

    def align_source(self, source: SourceConfig) -> SourceConfig:
        """Return `source` with the trained fields in the trained order. Raise `InputError` if it is incompatible."""
        config_key = f"sources.{self.name}"
        for fitted in self.input_fields:
            if fitted.name not in source.fields or source.fields[fitted.name].kind != fitted.kind:
                raise InputError(f"{config_key}.fields: the model needs {fitted.name!r} of kind {fitted.kind}; add it")

        trained = self.read_options
        for key, value, trained_value in [
            ("time", "set" if source.time else "unset", "set" if trained.has_time else "unset"),
            ("ordered", source.ordered, trained.ordered),
            ("snapshot", source.snapshot, trained.snapshot),
            ("lookback", source.lookback, trained.lookback),
            ("include_as_of", source.include_as_of or trained.include_as_of, trained.include_as_of),
        ]:
            if value != trained_value:
                raise InputError(
                    f"{config_key}.{key}: differs from training (found {value}, expected {trained_value}); "
                    "make it the same"
                )
        if trained.has_known_at and not source.known_at:
            raise InputError(
                f"{config_key}: the model was trained with `known_at`; add it, or set it to the `time` column"
            )
        fields = {fitted.name: source.fields[fitted.name] for fitted in self.input_fields}
        timezone = source.timezone or trained.timezone
        return source.model_copy(
            update={"fields": fields, "timezone": timezone, "include_as_of": trained.include_as_of}
        )


def create_fields(source_name: str, source: SourceConfig) -> list[Field]:
    """Return an unfitted plugin for each of a source's declared fields."""
    return [
        _create_field(name, spec.kind, spec.model_extra or {}, f"sources.{source_name}.fields.{name}")
        for name, spec in source.fields.items()
    ]


def get_training_timestamp_kind(schema: list[FittedSource]) -> TimestampKind | None:
    """Return the kind of the training event times, which all sources share."""
    kinds = (source.read_options.timestamp_kind for source in schema)
    return next(filter(None, kinds), None)


def _create_field(name: str, kind: str, settings: dict[str, Any], config_key: str) -> Field:
    field_class = FIELDS.get(kind, config_key)
    return field_class(name, field_class.Settings.parse(settings, config_key))
