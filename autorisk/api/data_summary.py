"""The result of `autorisk check`, and its rendering in a terminal or a notebook."""

from dataclasses import dataclass
from typing import Literal

from rich.console import Console, ConsoleOptions, RenderResult
from rich.jupyter import JupyterMixin
from rich.table import Column, Table
from rich.text import Text

from autorisk.evaluation.leakage import UnivariateScore

# If this fraction of the samples has an excluded event on the day of the cut-off, the source may hold snapshots.
SNAPSHOT_WARNING_RATE = 0.5
_MAX_DISPLAYED_CODES = 5
_MAX_DISPLAYED_PHRASES = 3
_MIN_DISPLAYED_MISSING_RATE_SHIFT = 0.1


@dataclass
class FieldSummary:
    """Statistics of one field of a source."""

    name: str
    kind: str
    missing_rate: float  # fraction of the events
    rare_rate: float | None  # fraction of the training values or subwords that map to [UNK]
    identifies_users: bool
    amount_phrases: list[str] | None  # for an amount in text: its contexts, such as `new balance #`; none if positional
    median: float | None  # of an amount in text


@dataclass
class SourceSummary:
    """Counts, time range and fields of one source."""

    name: str
    row_count: int
    event_count: int
    training_event_count: int
    unmatched_row_count: int
    skipped_row_count: int
    user_count: int
    first_time: str | None
    last_time: str | None
    median_history_length: float  # in events
    max_history_length: int
    user_overlap: dict[str, float]  # fraction of its users that occur in each other table
    fields: list[FieldSummary]


@dataclass
class TargetSummary:
    """Label counts of one target, and each input's univariate score on the training rows."""

    name: str
    training_counts: dict[str, int]  # by class, with the positive one second; under "numbers" for a numeric target
    held_out_count: int
    immature_count: int  # labels that were not yet known at the split
    mean: float | None  # of a numeric target's training labels
    univariate_scores: list[UnivariateScore]


@dataclass
class InputSummary:
    """Statistics of one user feature, or of the baseline."""

    name: str
    is_baseline: bool
    kind: Literal["number", "category"]
    missing_rate: float  # fraction of all samples
    held_out_missing_rate: float | None
    special_code_rates: dict[str, float]  # for a number: the rate of each code, such as "no hit" or 9999
    rare_rate: float | None  # for a category: the rate of values that are too rare to have their own column


@dataclass
class SamplesSummary:
    """Counts, targets and user features of the samples."""

    row_count: int
    user_count: int
    held_out_count: int
    empty_history_count: int
    user_overlap: dict[str, float]  # fraction of its users that occur in each source
    targets: list[TargetSummary]
    inputs: list[InputSummary]
    same_day_counts: dict[str, int]  # by source: samples that do not see an event dated the day of their cut-off


@dataclass
class DataSummary(JupyterMixin):
    """The result of `autorisk.check`. It renders itself in a terminal or a notebook."""

    sources: list[SourceSummary]
    samples: SamplesSummary | None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for source in self.sources:
            yield from _render_source(source)
        if self.samples:
            yield from _render_samples(self.samples)


def describe_same_day_exclusion(source_name: str, excluded_count: int, sample_count: int) -> str:
    """Return a message about the samples that do not see a source's events of the day of their cut-off."""
    message = (
        f"{excluded_count:,} samples ({excluded_count / sample_count:.0%}) do not see {source_name} "
        "dated the same day as their `as_of`"
    )
    if excluded_count < SNAPSHOT_WARNING_RATE * sample_count:
        return message
    return (
        f"{message}. If those rows are snapshots, such as month-end balances, each sample loses its latest one: "
        "make `as_of` the next day"
    )


def _render_source(source: SourceSummary) -> RenderResult:
    yield Text(source.name, "bold")
    yield Text(
        f"  {source.row_count:,} rows, {source.event_count:,} events ({source.training_event_count:,} to train on), "
        f"{source.user_count:,} users"
    )
    if source.first_time:
        yield Text(f"  from {source.first_time} to {source.last_time}")
    yield Text(f"  events a user: median {source.median_history_length:,.0f}, longest {source.max_history_length:,}")
    if source.unmatched_row_count:
        yield Text(f"  {source.unmatched_row_count:,} rows have no match in the lookup")
    if source.skipped_row_count:
        yield Text(f"  {source.skipped_row_count:,} rows were dropped by `skip` or as footers")
    yield from _render_user_overlap(source.user_overlap)
    table = _create_table("field", "kind", "missing", "rare", "")
    for field in source.fields:
        rare_rate = "" if field.rare_rate is None else f"{field.rare_rate:.1%}"
        note = "nearly constant for a user, like an id" if field.identifies_users else ""
        if field.amount_phrases is not None:
            note = _describe_text_amount(field.amount_phrases, field.median)
        table.add_row(Text(field.name), field.kind, f"{field.missing_rate:.1%}", rare_rate, Text(note))
    yield table


def _describe_text_amount(phrases: list[str], median: float | None) -> str:
    origin = ", ".join(f'"{phrase}"' for phrase in phrases[:_MAX_DISPLAYED_PHRASES]) or "other numbers with a currency"
    return f"from {origin}" if median is None else f"from {origin}; median {median:,.10g}"


def _render_samples(samples: SamplesSummary) -> RenderResult:
    yield Text("samples", "bold")
    yield Text(f"  {samples.row_count:,} rows, {samples.user_count:,} users, {samples.held_out_count:,} rows held out")
    yield Text(f"  {samples.empty_history_count:,} samples have no event before their cut-off")
    for source_name, excluded_count in samples.same_day_counts.items():
        yield Text(f"  {describe_same_day_exclusion(source_name, excluded_count, samples.row_count)}")
    yield from _render_user_overlap(samples.user_overlap)
    for target in samples.targets:
        yield from _render_target(target)
    if samples.inputs:
        yield _build_input_table(samples)


def _render_target(target: TargetSummary) -> RenderResult:
    if target.mean is None:
        counts = ", ".join(f"{count:,} of {name!r}" for name, count in target.training_counts.items()) or "no labels"
    else:
        counts = f"{sum(target.training_counts.values()):,} numbers with a mean of {target.mean:,.4g}"
    immature = f"; {target.immature_count:,} not yet known at the split" if target.immature_count else ""
    yield Text(f"  target {target.name}: {counts} to train on; {target.held_out_count:,} held out{immature}")
    for score in target.univariate_scores:
        if score.is_leak:
            yield Text(
                f"    {score.name!r} alone nearly decides it ({score.value:.3f}), so there will be no verdict; "
                "check that it was not written after the outcome",
                "bold",
            )


def _build_input_table(samples: SamplesSummary) -> Table:
    headings = [f"{'AUC' if target.mean is None else 'rank corr.'} alone: {target.name}" for target in samples.targets]
    scores_by_target = [
        {score.name: f"{score.value:.3f}" for score in target.univariate_scores} for target in samples.targets
    ]
    table = _create_table("input", "kind", "missing", *headings, "")
    for column in samples.inputs:
        scores = [target_scores.get(column.name, "") for target_scores in scores_by_target]
        notes = Text("; ".join(_list_input_notes(column)))
        table.add_row(Text(column.name), column.kind, f"{column.missing_rate:.1%}", *scores, notes)
    return table


def _list_input_notes(column: InputSummary) -> list[str]:
    notes = ["the baseline"] if column.is_baseline else []
    notes += [f"code {code} in {rate:.1%}" for code, rate in column.special_code_rates.items()][:_MAX_DISPLAYED_CODES]
    if column.rare_rate:
        notes.append(f"{column.rare_rate:.1%} rare")
    held_out_rate = column.held_out_missing_rate
    if held_out_rate is not None and abs(held_out_rate - column.missing_rate) > _MIN_DISPLAYED_MISSING_RATE_SHIFT:
        notes.append(f"missing in {held_out_rate:.1%} of the held-out rows")
    return notes


def _create_table(*headings: str) -> Table:
    return Table(*(Column(Text(heading), overflow="fold") for heading in headings), box=None, padding=(0, 0, 0, 2))


def _render_user_overlap(user_overlap: dict[str, float]) -> RenderResult:
    if user_overlap:
        yield Text("  of its users, " + ", ".join(f"{rate:.1%} are in {name}" for name, rate in user_overlap.items()))
