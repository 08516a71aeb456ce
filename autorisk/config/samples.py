"""The `samples` section of the config, with its targets."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from autorisk.config.durations import Duration
from autorisk.config.paths import validate_path
from autorisk.config.tables import TableConfig
from autorisk.config.types import StringList, TimeColumn, ensure_list
from autorisk.options import Options

_EVENT_TARGET_KEYS = ("aggregate", "field", "where", "at_least", "at_most")
_COLUMN_TARGET_KEYS = ("positive", "missing", "known_at")
_TABLE_ONLY_KEYS = ("id", "features", "baseline", "protected", "weight", "group", "exposure", "where", "skip", "join")


class TargetConfig(Options):
    """A prediction target: a column of the samples, or an aggregate of the events that follow each cut-off."""

    name: str = Field(description="the target's name in commands and outputs; by default, its column")
    column: str = Field(description="the column of labels; by default, the target's name")
    kind: Literal["classes", "number"] | None = Field(
        None, description="required if the column has more than two distinct numbers"
    )
    positive: StringList = Field(
        [], description="the values of the bad outcome. By default 1, true, yes, or a common label such as `bad`"
    )
    missing: StringList = Field([], description="values that mean unlabelled, besides nulls, `NA`, `.` and the like")
    known_at: str | None = Field(None, description="the column with the time at which the label became known")
    horizon: Duration | None = Field(None, description="how long after `as_of` a label becomes known, such as `6mo`")
    source: str | None = Field(
        None, description="computes the labels from this source's events within the `horizon`, instead of a column"
    )
    aggregate: Literal["count", "sum", "mean", "min", "max"] | None = Field(
        None, description="the aggregation function for those events"
    )
    field: str | None = Field(None, description="the field or column whose numbers are aggregated")
    where: dict[str, StringList] = Field({}, description="`{field: [values]}`: only the events that match in each")
    at_least: float | None = Field(None, description="the label is 1 if the aggregate is at least this")
    at_most: float | None = Field(
        None, description="the label is 1 if it is at most this. With neither key, the target is the aggregate"
    )

    @property
    def has_threshold(self) -> bool:
        """Whether the aggregate of an event target is converted to a binary label."""
        return self.at_least is not None or self.at_most is not None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        """Accept a bare name, and default `name` and `column` to each other."""
        settings = value if isinstance(value, dict) else {"name": value}
        name = settings.get("name", settings.get("column"))
        return {"name": name, "column": name, **settings} if name else settings

    @model_validator(mode="after")
    def _validate_key_combinations(self) -> Self:
        if self.known_at and self.horizon:
            raise ValueError("give `known_at` or `horizon`, not both")
        if self.kind == "number" and (self.positive or self.has_threshold):
            raise ValueError("`kind: number` has no positive class; drop it, or `positive`, `at_least` and `at_most`")
        if self.source:
            self._validate_event_target()
        elif key := _find_first_set_key(self, _EVENT_TARGET_KEYS):
            raise ValueError(f"`{key}` is for a target from events; add `source` and `horizon`")
        return self

    def _validate_event_target(self) -> None:
        if key := _find_first_set_key(self, _COLUMN_TARGET_KEYS):
            raise ValueError(f"`{key}` is for a column of labels, and this target comes from `source`; remove it")
        if not self.horizon or not self.aggregate:
            raise ValueError("a target from events needs `horizon` and `aggregate`, such as `3mo` and `count`")
        if self.aggregate != "count" and not self.field:
            raise ValueError(f"`aggregate: {self.aggregate}` needs `field`; name the amount")
        if self.kind == "classes" and not self.has_threshold:
            raise ValueError("an aggregate is a number; for classes, add `at_least` or `at_most`")
        if self.at_least is not None and self.at_most is not None and self.at_least > self.at_most:
            raise ValueError(
                f"`at_least` is above `at_most` ({self.at_least} > {self.at_most}), so no label could be 1; "
                "correct them"
            )


class SamplesConfig(TableConfig):
    """The rows to embed or score: those of a table, or every user at regular cut-offs."""

    path: Any = Field(None, description="a file, glob or directory; from Python also a pandas or Arrow table")
    user: str = Field("", description="the column of user ids. Required with `path`")
    every: Duration | None = Field(None, description="instead of `path`: a cut-off for each user every `1mo`, `1w`...")
    active_within: Duration | None = Field(None, description="with `every`: only users with an event in this window")
    id: str | None = Field(
        None, description="a column that is copied into every output, such as the application's number"
    )
    as_of: TimeColumn | None = Field(None, description="the column of cut-offs. A user may have many rows")
    targets: Annotated[list[TargetConfig], BeforeValidator(ensure_list, TargetConfig | list[TargetConfig])] = Field(
        [], description="what to predict: binary, of up to 100 classes, or a number"
    )
    features: StringList = Field([], description="columns or globs: your own features")
    baseline: str | None = Field(None, description="the column with the score of the baseline model")
    protected: StringList = Field([], description="columns that are reported on, and never an input")
    weight: str | None = Field(None, description="the column of sample weights, if the table is down-sampled")
    group: str | None = Field(None, description="a column, such as the person, whose rows stay together in every fold")
    exposure: str | None = Field(None, description="the column with the amount at risk, for expected loss")

    @property
    def column_targets(self) -> list[TargetConfig]:
        """The targets whose labels are columns of the table."""
        return [target for target in self.targets if not target.source]

    @property
    def training_columns(self) -> list[str]:
        """The columns that the table must have for training, besides its keys and features."""
        label_columns = [column for target in self.column_targets for column in (target.column, target.known_at)]
        return [name for name in (self.baseline, *self.protected, *label_columns, self.weight, self.group) if name]

    @field_validator("path")
    @classmethod
    def _validate_optional_path(cls, path: Any) -> Any:
        return None if path is None else validate_path(path)

    @model_validator(mode="after")
    def _validate_path_or_every(self) -> Self:
        if (self.path is None) == (self.every is None):
            raise ValueError("give either `path`, a table of samples, or `every`, such as `every: 1mo`")
        if self.every:
            self._validate_no_table_settings()
            self.as_of = self.as_of or "as_of"  # The column's name in outputs, and in a table passed for scoring.
        elif not self.user:
            raise ValueError("`user` is required with `path`; add it")
        elif self.active_within:
            raise ValueError("`active_within` selects the users of `every`; with `path`, remove it")
        return self

    @model_validator(mode="after")
    def _validate_unique_target_names(self) -> Self:
        names = [target.name for target in self.targets]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two targets are named {name!r}; give each a unique `name`")
        return self

    def _validate_no_table_settings(self) -> None:
        if key := _find_first_set_key(self, _TABLE_ONLY_KEYS):
            raise ValueError(f"`{key}` needs a table of samples, and `every` makes none; remove it, or give `path`")
        if self.column_targets:
            name = self.column_targets[0].name
            raise ValueError(f"target {name!r} is a column, and `every` makes no table; give it a `source`")


def _find_first_set_key(options: Options, keys: tuple[str, ...]) -> str | None:
    """Return the first of `keys` whose value in `options` is neither None nor an empty collection."""
    return next((key for key in keys if getattr(options, key) not in (None, [], {})), None)
