"""Fit an `AggregatePlan` on training events, without labels.

Sources and fields are processed in name order, so the order of keys in the config does not affect the plan.
"""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations

import numpy as np
import scipy  # SciPy imports `scipy.stats` on first use, so scoring does not pay for it.

from autorisk.clock import MICROSECONDS_PER_DAY
from autorisk.features.aggregates.plan import (
    MAX_EVENT_TYPES_PER_SOURCE,
    AggregatePlan,
    AmountBreakdown,
    CategoryPlan,
    SourcePlan,
)
from autorisk.features.aggregates.transitions import NO_EVENT_TYPE, find_transitions
from autorisk.features.aggregates.windows import (
    CANDIDATE_WINDOW_DAYS,
    WindowSettings,
    select_date_windows,
    select_windows,
)
from autorisk.features.segment_ops import GroupIndex, compute_between_group_variation
from autorisk.features.source_events import SourceEvents
from autorisk.fields.tokens import MISSING_TOKEN, RESERVED_TOKEN_COUNT, UNKNOWN_TOKEN
from autorisk.utils.frequencies import find_top_values
from autorisk.utils.rounding import round_significant

_MIN_GAP_DAYS = 1 / 1440  # Events less than a minute apart count as one action.

_MAX_RATIOS = 6
_MAX_RATIO_FIT_EVENTS = 20_000
_MAX_BREAKDOWN_FIT_EVENTS = 50_000

_MIN_VALUES_PER_CATEGORY = 8
_MAX_VALUES_PER_CATEGORY = 50
_MIN_VALUE_SAMPLE_COUNT = 3
_MIN_VALUE_SAMPLE_FRACTION = 0.01
_MAX_ORDINAL_LEVELS = 24
_ORDINAL_VALUE_PATTERN = re.compile(r"(?P<prefix>\D*?)(?P<level>-?\d{1,3})(?P<suffix>\D*)")
_TYPICAL_EVENT_TYPE_COUNT = 12
_MAX_GROUPING_DISTINCT_SHARE = 0.95

_MAX_INSPECTED_TEXTS_PER_TOKEN = 100
_MIN_WHOLE_WORD_RATE = 0.9
_WORD_PATTERN = re.compile(r"\w\S*\w")  # From the first to the last letter between spaces, so `M-PESA` is one word.

# Numbers of category values that get columns, divided equally among the sources.
_VALUE_BUDGET = 120
_DETAILED_BREAKDOWN_BUDGET = 45
_BASIC_BREAKDOWN_BUDGET = 60

_MAX_TRANSITIONS = 16
_TRANSITION_GAP_QUANTILE = 0.2
_MIN_TRANSITION_LIFT = 1.5  # Observed count divided by expected count.
_MIN_TRANSITION_SCORE = 20


def fit_plan(
    events_by_source: dict[str, SourceEvents], time_columns: Mapping[str, str | None], windows: WindowSettings
) -> AggregatePlan:
    """Select the windows, category values, ratios and transitions to aggregate.

    Args:
        events_by_source: The events of the training samples.
        time_columns: The name of each source's time column, or None.
        windows: What the config says about the look-back windows.
    """
    budget_fraction = 1 / len(events_by_source)
    with np.errstate(all="ignore"):
        sources = [
            _fit_source_plan(events, time_columns[name], windows, budget_fraction)
            for name, events in events_by_source.items()
        ]
    return _fit_transitions(AggregatePlan(sources), events_by_source)


def _fit_source_plan(
    events: SourceEvents, time_column: str | None, windows: WindowSettings, budget_fraction: float
) -> SourcePlan:
    """Plan one source, which gets `budget_fraction` of each column budget."""
    fitted = events.source.fitted
    value_types = dict(sorted((field.name, field.plugin.reads) for field in fitted.declared_fields))
    amounts = {name: events.read_numbers(name) for name in value_types if value_types[name] in ("number", "time")}
    category_names = [name for name in value_types if name not in amounts]
    value_budget = budget_fraction * _VALUE_BUDGET / max(len(category_names), 1)
    max_value_count = int(np.clip(value_budget, _MIN_VALUES_PER_CATEGORY, _MAX_VALUES_PER_CATEGORY))
    categories = [_fit_category_plan(events, name, max_value_count) for name in category_names]
    scalar_categories = [category for category in categories if category.tokens and not category.is_text]
    _add_amount_breakdowns(scalar_categories, amounts, events, budget_fraction)

    has_time = fitted.read_options.has_time and len(events.times) > 0
    window_days, recent_window_days = select_windows(events, windows) if has_time else ([], 0.0)
    gap_days = _compute_gap_days(events)
    type_category = min(scalar_categories, key=lambda plan: _compute_event_type_penalty(plan, events), default=None)
    event_type_field = type_category.name if type_category else None
    options = fitted.read_options
    has_items = options.snapshot or options.static
    date_fields = [name for name in amounts if has_items and value_types[name] == "time"]
    distinct_shares = {name: _compute_distinct_share(events, name) for name in category_names if has_items}
    compares_snapshots = options.snapshot and has_time and np.isfinite(events.read_previous_snapshot()[1]).any()
    for category in scalar_categories:
        category.groups_items = distinct_shares.get(category.name, 1) < _MAX_GROUPING_DISTINCT_SHARE
    return SourcePlan(
        name=fitted.name,
        activity_field=time_column or event_type_field or next(iter(value_types)),
        has_time=has_time,
        is_ordered=fitted.read_options.ordered,
        has_time_of_day=has_time and len(np.unique(events.local_hours % 24)) > 2,
        has_simultaneous_events=has_time and bool(events.is_new_timestamp.mean() < 0.7),
        window_days=window_days,
        median_gap_days=round_significant(float(np.median(gap_days)), 3) if len(gap_days) else 0.0,
        recent_window_days=recent_window_days,
        amount_fields=list(amounts),
        constant_amount_fields=[name for name, values in amounts.items() if _is_constant(values, events.histories)],
        signed_amount_fields=[name for name, values in amounts.items() if (values < 0).any()],
        ratio_pairs=_select_ratio_pairs({name: amounts[name] for name in amounts if value_types[name] == "number"}),
        categories=categories,
        event_type_field=event_type_field,
        includes_as_of=has_time and options.include_as_of and not options.snapshot,
        date_window_days={name: days for name in date_fields if (days := select_date_windows(events, name, windows))},
        item_field=max(distinct_shares, key=distinct_shares.__getitem__, default=None) if compares_snapshots else None,
    )


def _compute_distinct_share(events: SourceEvents, field_name: str) -> float:
    """Return the share of events that are the first of their sample with that raw value. It is 1 for an item's id."""
    pairs = events.histories.index << 32 | events.factorize_values(field_name).astype(np.int64)
    return len(np.unique(pairs)) / max(len(pairs), 1)


def _compute_gap_days(events: SourceEvents) -> np.ndarray:
    """Return the gaps between consecutive events of the same sample that are at least `_MIN_GAP_DAYS`."""
    is_same_sample = np.diff(events.histories.index) == 0
    gap_days = np.diff(events.times)[is_same_sample] / MICROSECONDS_PER_DAY
    return gap_days[gap_days >= _MIN_GAP_DAYS]


def _is_constant(values: np.ndarray, histories: GroupIndex) -> bool:
    """Return whether an amount varies within fewer than 1% of the histories that have several values of it."""
    valid_indices = np.flatnonzero(~np.isnan(values))
    valid_values = values[valid_indices]
    groups = histories.select(valid_indices)
    varies = (groups.max(valid_values) > groups.min(valid_values))[groups.counts > 1]
    return bool(len(varies) and varies.mean() < 0.01)


def _select_ratio_pairs(amounts: dict[str, np.ndarray]) -> list[tuple[str, str]]:
    """Return the pairs of amounts with the highest absolute Spearman correlation, the smaller amount first."""
    magnitudes = {name: np.abs(np.nan_to_num(values[:_MAX_RATIO_FIT_EVENTS])) for name, values in amounts.items()}
    ranks = {
        name: scipy.stats.rankdata(values) for name, values in magnitudes.items() if len(values) and np.ptp(values)
    }
    pairs = combinations(sorted(ranks, key=lambda name: magnitudes[name].mean()), 2)
    return sorted(pairs, key=lambda pair: -abs(np.corrcoef(ranks[pair[0]], ranks[pair[1]])[0, 1]))[:_MAX_RATIOS]


def _fit_category_plan(events: SourceEvents, field_name: str, max_value_count: int) -> CategoryPlan:
    plugin = events.get_plugin(field_name)
    if not plugin.tokens:
        return CategoryPlan(field_name, is_text=True)
    is_text = not isinstance(events.read_tokens(field_name)[1], slice)
    tokens = _select_top_tokens(events, field_name, max_value_count)

    get_token_name = getattr(plugin, "name_of", lambda token: None)  # Naming tokens is optional for a plugin.
    names = [
        "missing" if token == MISSING_TOKEN and not is_text else get_token_name(token) or f"no. {token}"
        for token in tokens
    ]
    if is_text:
        names = [
            name if _is_whole_word(events, field_name, token, name) else f"no. {token}"
            for name, token in zip(names, tokens, strict=True)
        ]
    value_names = [
        name if names.count(name) == 1 else f"{name} no. {token}" for name, token in zip(names, tokens, strict=True)
    ]

    ordinal_levels = None
    if not is_text and plugin.tokens <= RESERVED_TOKEN_COUNT + _MAX_ORDINAL_LEVELS:
        # An ordinal category keeps its rare values too, because the highest levels are usually the rarest.
        vocabulary = range(RESERVED_TOKEN_COUNT, plugin.tokens)
        rare_tokens = [token for token in vocabulary if token not in tokens and get_token_name(token)]
        ordinal_levels = _parse_ordinal_levels([get_token_name(token) for token in tokens + rare_tokens])
        if ordinal_levels:
            tokens += rare_tokens
            value_names += [get_token_name(token) for token in rare_tokens]
    return CategoryPlan(field_name, is_text, tokens, value_names, ordinal_levels)


def _is_whole_word(events: SourceEvents, field_name: str, token: int, subword: str) -> bool:
    """Return whether nearly all texts with `token` have `subword` as a word, and not as a fragment of one."""
    tokens, event_indices = events.read_tokens(field_name)
    matching_events = np.asarray(event_indices)[tokens == token]
    inspected_events = matching_events[:: 1 + len(matching_events) // _MAX_INSPECTED_TEXTS_PER_TOKEN]
    texts = events.read_values(field_name, inspected_events).to_pylist()
    has_word = [subword in _WORD_PATTERN.findall(unicodedata.normalize("NFKC", text or "").lower()) for text in texts]
    return sum(has_word) >= _MIN_WHOLE_WORD_RATE * len(has_word)


def _select_top_tokens(events: SourceEvents, field_name: str, max_count: int) -> list[int]:
    """Return the tokens that occur in the most samples. Ties are broken by the number of events."""
    tokens, event_indices = events.read_tokens(field_name)
    sample_count = events.histories.sample_count
    vocabulary_size = max(events.get_plugin(field_name).tokens, RESERVED_TOKEN_COUNT)
    token_sample_pairs = np.unique(tokens.astype(np.int64) * sample_count + events.histories.index[event_indices])
    samples_per_token = np.bincount(token_sample_pairs // sample_count, minlength=vocabulary_size)
    # The vocabulary covers training users better than new applicants, so the share of unknown tokens would drift.
    samples_per_token[UNKNOWN_TOKEN] = 0
    tokens_by_event_count = find_top_values(np.bincount(tokens))
    top_tokens = tokens_by_event_count[find_top_values(samples_per_token[tokens_by_event_count], max_count)]
    min_sample_count = max(_MIN_VALUE_SAMPLE_COUNT, _MIN_VALUE_SAMPLE_FRACTION * sample_count)
    return top_tokens[samples_per_token[top_tokens] >= min_sample_count].tolist()


def _parse_ordinal_levels(value_names: list[str | None]) -> list[float | None] | None:
    """Return the number in each name if all but two of the names differ only in that number, or else None."""
    matches = [_ORDINAL_VALUE_PATTERN.fullmatch(name or "") for name in value_names]
    valid_matches = [match for match in matches if match]
    templates = {(match["prefix"], match["suffix"]) for match in valid_matches}
    if len(valid_matches) < max(3, len(value_names) - 2) or len(templates) > 1:
        return None
    is_hyphenated = all(match["level"].startswith("-") for match in valid_matches)  # As in `late-30`.
    sign = -1 if is_hyphenated else 1
    return [sign * float(match["level"]) if match else None for match in matches]


def _add_amount_breakdowns(
    categories: list[CategoryPlan], amounts: dict[str, np.ndarray], events: SourceEvents, budget_fraction: float
) -> None:
    """Break each amount down by every category, in detail by the one that explains most of its rank variance."""
    if not categories:
        return
    for amount_name, values in amounts.items():
        valid_indices = np.flatnonzero(~np.isnan(values))[:_MAX_BREAKDOWN_FIT_EVENTS]
        centered_ranks = scipy.stats.rankdata(values[valid_indices]) - (len(valid_indices) + 1) / 2
        explained_variation = []
        for category in categories:
            token_indices, _ = events.read_token_indices(category.name, category.tokens)
            explained_variation.append(compute_between_group_variation(token_indices[valid_indices], centered_ranks))
        best_category = categories[np.argmax(explained_variation)]
        for category in categories:
            is_detailed = category is best_category
            budget = _DETAILED_BREAKDOWN_BUDGET if is_detailed else _BASIC_BREAKDOWN_BUDGET / (len(categories) - 1)
            value_count = min(len(category.tokens), max(2, int(budget_fraction * budget / len(amounts))))
            category.amount_breakdowns[amount_name] = AmountBreakdown(value_count, is_detailed)


def _compute_event_type_penalty(category: CategoryPlan, events: SourceEvents) -> float:
    """Return a low value for a category with about a dozen values that cover all events and vary within a history."""
    token_indices, _ = events.read_token_indices(category.name, category.tokens)
    is_same_sample = np.diff(events.histories.index) == 0
    change_rate = (np.diff(token_indices) != 0)[is_same_sample].sum() / max(is_same_sample.sum(), 1)
    cardinality_penalty = abs(np.log(len(category.tokens) / _TYPICAL_EVENT_TYPE_COUNT))
    uncovered_fraction = (token_indices >= MAX_EVENT_TYPES_PER_SOURCE).mean()
    return cardinality_penalty + 3 * uncovered_fraction + 3 * (change_rate < 0.02)


def _fit_transitions(plan: AggregatePlan, events_by_source: dict[str, SourceEvents]) -> AggregatePlan:
    """Return `plan` with the transitions that are far more frequent than under independence, ranked by G-test term."""
    source_gaps = [_compute_gap_days(events_by_source[name]) for name in plan.get_event_type_tokens()]
    gap_days = np.concatenate([np.zeros(0), *source_gaps])
    if not len(gap_days):
        return plan
    window_index = np.searchsorted(CANDIDATE_WINDOW_DAYS, np.quantile(gap_days, _TRANSITION_GAP_QUANTILE))
    window_days = float(CANDIDATE_WINDOW_DAYS.take(window_index, mode="clip"))

    type_count = len(plan.list_event_types())
    _, event_types, next_types = find_transitions(plan, events_by_source, window_days)
    is_pair = (event_types != NO_EVENT_TYPE) & (next_types != NO_EVENT_TYPE)
    pair_indices = event_types[is_pair] * type_count + next_types[is_pair]
    observed = np.bincount(pair_indices, minlength=type_count**2).reshape(type_count, type_count)
    expected = 1 + np.outer(observed.sum(axis=1), observed.sum(axis=0)) / np.maximum(observed.sum(), 1)
    is_candidate = (observed > _MIN_TRANSITION_LIFT * expected) & ~np.eye(type_count, dtype=bool)
    scores = observed * np.log((observed + 1) / expected) * is_candidate
    top_pairs = np.argsort(-scores, axis=None, kind="stable")[:_MAX_TRANSITIONS]
    transitions = [divmod(int(pair), type_count) for pair in top_pairs if scores.flat[pair] > _MIN_TRANSITION_SCORE]
    return replace(plan, transition_window_days=window_days, transitions=transitions)
