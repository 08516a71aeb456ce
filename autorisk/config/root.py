"""The top-level config, its `split` section, and the validation that spans several sections."""

from collections.abc import Iterator
from typing import Self

from pydantic import ConfigDict, Field, model_validator

from autorisk.config.columns import normalize_column_name, normalize_column_names
from autorisk.config.model import DEFAULT_TASKS, ModelSettings, TaskWeights, TrainSettings
from autorisk.config.samples import SamplesConfig
from autorisk.config.scorer import ScorerConfig
from autorisk.config.tables import FileConfig, SourceConfig
from autorisk.config.types import CoercedString
from autorisk.errors import suggest_name
from autorisk.options import Options


class SplitConfig(Options):
    """The held-out samples: those from a date on (out of time), or those that a column marks."""

    oot_from: CoercedString | None = Field(None, description="holds out the samples with an `as_of` from this date on")
    column: str | None = Field(None, description="of `samples`: 1, true or yes if held out, else 0, false or no")

    @model_validator(mode="after")
    def _validate_exactly_one_key(self) -> Self:
        if (self.oot_from is None) == (self.column is None):
            raise ValueError("give either `oot_from` or `column`")
        return self


class Config(Options):
    """The validated content of a YAML config."""

    model_config = ConfigDict(protected_namespaces=())

    sources: dict[str, SourceConfig] = Field(min_length=1, description="the tables of events, by name")
    samples: SamplesConfig | None = Field(None, description="a row for each vector or score; by default, each user")
    split: SplitConfig | None = Field(None, description="the held-out samples; without it, `evaluate` cross-validates")
    model: ModelSettings = Field(default_factory=lambda: ModelSettings.parse({}), description="the network")
    tasks: TaskWeights = Field(
        DEFAULT_TASKS, description="a weight for each task, or `{weight, ...}` with its settings"
    )
    train: TrainSettings = Field(
        default_factory=lambda: TrainSettings.parse({}), description="the training limits, hardware and optimiser"
    )
    scorer: ScorerConfig = Field(
        default_factory=lambda: ScorerConfig.parse({}), description="exclusions, monotone constraints and windows"
    )

    def iter_files(self) -> Iterator[FileConfig]:
        """Yield the config of every source, samples table and lookup table that has a `path`."""
        for table in [*self.sources.values(), self.samples]:
            if table and table.path is not None:
                yield table
                if table.join:
                    yield table.join

    @model_validator(mode="after")
    def _validate_split_column(self) -> Self:
        if self.split and self.split.column and not self.samples:
            raise ValueError("split.column: names a column of `samples`, and there are none; add `samples`")
        return self

    @model_validator(mode="after")
    def _validate_periodic_samples(self) -> Self:
        if not self.samples or not self.samples.every:
            return self
        if not any(source.time for source in self.sources.values()):
            raise ValueError("samples.every: no source has `time`, so there are no dates to cut at; add it")
        if self.split and self.split.column:
            raise ValueError("split.column: `samples.every` makes no table to have it; use `oot_from`")
        self.samples.user = self.samples.user or next(iter(self.sources.values())).user
        return self

    @model_validator(mode="after")
    def _validate_target_references(self) -> Self:
        if not self.samples:
            return self
        for target in self.samples.targets:
            location = f"samples.targets: {target.name!r}"
            if target.horizon and not self.samples.as_of:
                raise ValueError(f"{location}: `horizon` counts from `as_of`; add `as_of` to `samples`")
            if not target.source:
                continue
            if target.source not in self.sources:
                hint = suggest_name(target.source, self.sources)
                raise ValueError(f"{location}: there is no source {target.source!r}; {hint}")
            if not self.sources[target.source].time:
                raise ValueError(f"{location}: source {target.source!r} has no `time`, so no event is in the `horizon`")
        return self

    @model_validator(mode="after")
    def _validate_sources_support_cutoffs(self) -> Self:
        has_cutoffs = (self.samples and self.samples.as_of) or (self.split and self.split.oot_from)
        for name, source in self.sources.items():
            if has_cutoffs and not source.time and not source.static:
                raise ValueError(
                    f"sources.{name}: has no `time`, so it cannot be cut at `as_of` or `oot_from`; "
                    "add `time`, or `static: true` if its rows were known before every cut-off"
                )
        return self

    @model_validator(mode="after")
    def _validate_no_label_leakage(self) -> Self:
        """Reject a target, protected or weight column that is also a model input."""
        samples = self.samples
        if not samples:
            return self
        for target in samples.column_targets:
            self._validate_not_an_input(samples, "a target", target.name, target.column)
        for column in samples.protected:
            self._validate_not_an_input(samples, "protected", column, column)
        if samples.weight:  # Usually only negatives are down-sampled, so the weight reveals the label.
            self._validate_not_an_input(samples, "the `weight`", samples.weight, samples.weight)
        return self

    def _validate_not_an_input(self, samples: SamplesConfig, role: str, name: str, column: str) -> None:
        """Raise if `column` of the samples, which is called `name` and described as `role`, is a model input."""
        normalized_column = normalize_column_name(column)
        if normalized_column in normalize_column_names([samples.baseline or "", *samples.features]):
            raise ValueError(f"samples: {column!r} is {role} and also a feature or the baseline; remove it there")
        # Events may have an unrelated weight field, so for the weight an equal name is no evidence of leakage.
        reserved_field_names = set() if column == samples.weight else normalize_column_names([name, column])
        for source_name, source in self.sources.items():
            reads_samples_table = any(is_same_table(file, samples) for file in (source, source.join) if file)
            for field_name, spec in source.fields.items():
                reads_column = normalized_column in normalize_column_names(spec.columns)
                has_reserved_name = normalize_column_name(field_name) in reserved_field_names
                if reads_column and (reads_samples_table or has_reserved_name):
                    raise ValueError(
                        f"sources.{source_name}.fields.{field_name}: {column!r} is {role}, so it cannot be an "
                        "input; remove the field, or rename it if it is another column of the same name"
                    )


def is_same_table(first: FileConfig, second: FileConfig) -> bool:
    """Return whether both configs refer to the same files, or to the same in-memory table."""
    return first.location == second.location
