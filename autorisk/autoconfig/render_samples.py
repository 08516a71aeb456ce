"""The YAML lines of the samples table."""

import re
from collections.abc import Callable, Iterator

from autorisk.autoconfig import name_patterns
from autorisk.autoconfig.column_sample import ColumnSample, ColumnType
from autorisk.autoconfig.infer_fields import is_possible_class_label
from autorisk.autoconfig.yaml_lines import REVIEW_MARKER, format_list, format_scalar

type _ColumnPredicate = Callable[[ColumnSample], bool]

_BAD_OUTCOME_VALUES = {"bad", "default", "defaulted", "fraud", "charged off"}
_SELF_EXPLANATORY_LABEL_VALUES = {"0", "true", "yes", "y", *_BAD_OUTCOME_VALUES}
_NUMERIC_TARGET_NAMES = ("target", "label", "y")
# The reasons not to suggest a column as a feature. The first that applies is reported.
_EXCLUSION_RULES: dict[str, _ColumnPredicate] = {
    "they are empty, or hold no scalar values": lambda column: column.column_type is ColumnType.UNUSABLE,
    "other times than the cut-off": lambda column: column.column_type in (ColumnType.TIME, ColumnType.TIME_OF_DAY),
    "they name something or someone": lambda column: column.is_id or column.column_type is ColumnType.TEXT,
    "they may tell the outcome": lambda column: column.matches_name(name_patterns.OUTCOME, name_patterns.TARGET),
    "they may be protected": lambda column: column.matches_name(name_patterns.PROTECTED),
    "one may suit `split: {column: ...}`": lambda column: column.matches_name(name_patterns.SPLIT),
}


class _UnassignedColumns:
    """The columns that have no config key yet."""

    def __init__(self, columns: list[ColumnSample]) -> None:
        self.columns = columns

    def pop_matching(self, predicate: _ColumnPredicate, max_count: int | None = None) -> list[ColumnSample]:
        """Remove and return the columns that satisfy `predicate`, or only the first `max_count` of them."""
        matches = list(filter(predicate, self.columns))[:max_count]
        self.columns = [column for column in self.columns if column not in matches]
        return matches


def render_sample_columns(columns: list[ColumnSample]) -> Iterator[str]:
    """Yield `id`, `weight`, `targets` and `protected`, and comments that account for all other `columns`.

    Args:
        columns: The columns of the samples, except the user and the cutoff.
    """
    unassigned = _UnassignedColumns(columns)
    for column in unassigned.pop_matching(_is_sample_id, max_count=1):
        yield f"id: {format_scalar(column.name)}"
    for column in unassigned.pop_matching(lambda column: column.matches_name(name_patterns.SAMPLE_WEIGHT), max_count=1):
        yield f"weight: {format_scalar(column.name)}"
    yield from _render_targets(unassigned)

    for reason, predicate in _EXCLUSION_RULES.items():
        excluded_columns = unassigned.pop_matching(predicate)
        if excluded_columns:
            yield f"# left out: {format_list(excluded_columns)}: {reason}"
    if not unassigned.columns:
        return
    yield f"# features: {format_list(unassigned.columns)}    # keep only those that were known at the cut-off"
    for column in unassigned.pop_matching(lambda column: column.has_ambiguous_decimal, max_count=1):
        warning_without_hint = column.warning.partition(";")[0]
        yield f'# decimal: "."    # for those features: {format_scalar(column.name)} {warning_without_hint}'
    yield "# baseline:    # the column with today's score, if there is one"


def _render_targets(unassigned: _UnassignedColumns) -> Iterator[str]:
    targets = unassigned.pop_matching(
        lambda column: _is_target_candidate(column) and column.matches_name(name_patterns.TARGET)
    )
    if not targets:
        # Values such as `Bad` count only if no name matches: next to a column `default`, they may be a credit grade.
        targets = unassigned.pop_matching(lambda column: _is_target_candidate(column) and _has_bad_outcome(column))
    if not targets:
        candidates = unassigned.pop_matching(_is_class_label_candidate)
        comment = "no name looks like a label"
        if len(candidates) > 1:
            comment = f"{REVIEW_MARKER}: keep the outcome among these columns"
        yield f"targets: {_format_targets(candidates)}    # {comment}"
        return

    yield f"targets: {_format_targets(targets)}    # if one takes months to show: [{{name: ..., horizon: 90d}}]"
    for column in targets:
        if column.cardinality == 2 and _SELF_EXPLANATORY_LABEL_VALUES.isdisjoint(_get_lowercase_values(column)):
            name = format_scalar(column.name)
            yield f"# {REVIEW_MARKER}: the bad outcome; write {{name: {name}, positive: ...}} above"
    protected_columns = unassigned.pop_matching(
        lambda column: column.matches_name(name_patterns.PROTECTED) and column.column_type is not ColumnType.UNUSABLE
    )
    if protected_columns:
        yield f"protected: {format_list(protected_columns)}    # reported on, never an input"


def _is_sample_id(column: ColumnSample) -> bool:
    return column.is_unique and column.matches_name(name_patterns.SAMPLE_ID)


def _is_class_label_candidate(column: ColumnSample) -> bool:
    return is_possible_class_label(column) and not column.matches_name(name_patterns.SPLIT)


def _is_target_candidate(column: ColumnSample) -> bool:
    is_numeric_target = column.column_type is ColumnType.AMOUNT and column.name.lower() in _NUMERIC_TARGET_NAMES
    return is_numeric_target or _is_class_label_candidate(column)


def _has_bad_outcome(column: ColumnSample) -> bool:
    """Return whether the column is binary, and one of its values names a bad outcome."""
    return column.cardinality == 2 and not _BAD_OUTCOME_VALUES.isdisjoint(_get_lowercase_values(column))


def _get_lowercase_values(column: ColumnSample) -> list[str]:
    return [value.lower() for value in column.distinct_values.to_pylist()]


def _format_targets(columns: list[ColumnSample]) -> str:
    return f"[{', '.join(map(_format_target, columns))}]"


def _format_target(column: ColumnSample) -> str:
    """Return the column's name, with an explicit `kind` if its values could be either classes or numbers."""
    name = format_scalar(column.name)
    numeric_value_count = sum(bool(re.fullmatch(r"-?[\d.]*\d", value)) for value in column.distinct_values.to_pylist())
    if numeric_value_count <= 2:
        return name
    return f"{{name: {name}, kind: {'classes' if is_possible_class_label(column) else 'number'}}}"
