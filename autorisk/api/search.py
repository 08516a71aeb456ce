"""`autorisk similar` and `autorisk analogy`: nearest-neighbour search over the users' embeddings."""

from collections import Counter
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.api.run import RunLike, load
from autorisk.api.search_results import Match, SearchResult, SourceHistory, UserHistory, truncate_value
from autorisk.clock import MICROSECONDS_PER_SECOND
from autorisk.data.dataset import DataSelection, Dataset
from autorisk.data.event_store import StoredSource
from autorisk.data.point_in_time import count_visible_events, gather_sample_sequences
from autorisk.errors import InputError
from autorisk.evaluation.vector_index import find_latest_sample_indices, load_or_build_index
from autorisk.io.parsing.timestamps import TimestampKind
from autorisk.plugins import Field

_LATEST_EVENT_COUNT = 5
_TOP_VALUE_COUNT = 3
_DISPLAYED_USER_COUNT = 4  # more columns do not fit in a terminal
_MIN_DISPLAYED_MATCHES = 2


class _QueryTerm(NamedTuple):
    """A user whose embedding is added to the query (`sign` 1) or subtracted from it (-1). `role` is its label."""

    role: str
    user_id: str
    sign: int


def similar(run: RunLike, user: str | int, *, k: int = 10) -> SearchResult:
    """Find the `k` users with the highest cosine similarity to `user`. A user is represented by their latest sample."""
    return _search(run, [_QueryTerm("user", str(user), 1)], k)


def analogy(run: RunLike, a: str | int, b: str | int, d: str | int, *, k: int = 10) -> SearchResult:
    """Find who is to user `d` as `a` is to `b`: the `k` other users with the highest cosine similarity to a - b + d."""
    return _search(run, [_QueryTerm("A", str(a), 1), _QueryTerm("B", str(b), -1), _QueryTerm("D", str(d), 1)], k)


def _search(run: RunLike, terms: list[_QueryTerm], k: int) -> SearchResult:
    if k < 1:
        raise InputError(f"k: found {k}; expected 1 or more")
    run = load(run)
    if not run.run_directory.config_path.exists():
        raise InputError(f"{run.path}: is a model directory, which holds no users; pass the run directory")
    with run.open_dataset(DataSelection()) as dataset:
        users = dataset.select(find_latest_sample_indices(dataset.samples))
        query_indices = [_find_user_row(users, term) for term in terms]
        event_counts = count_visible_events(
            users.store, users.user_indices[query_indices], users.samples.cutoff_times[query_indices], run.max_events
        )
        if not event_counts.all():
            term = terms[event_counts.argmin()]
            raise InputError(f"{term.role}: {term.user_id!r} has no events before their cut-off; choose another user")

        index = load_or_build_index(run, users)
        query_vector = np.array([term.sign for term in terms], np.float32) @ index.get_vectors(query_indices)
        match_indices, similarities = index.search(query_vector, k, query_indices)
        match_keys = pa.table(users.select(match_indices).samples.get_key_columns()).to_pylist()
        ranking = [
            Match(**keys, similarity=float(similarity))
            for keys, similarity in zip(match_keys, similarities, strict=True)
        ]

        displayed_matches = match_indices[: max(_MIN_DISPLAYED_MATCHES, _DISPLAYED_USER_COUNT - len(terms))]
        roles = [term.role for term in terms] + [f"match {rank + 1}" for rank in range(len(displayed_matches))]
        histories = [
            _summarize_history(users.select(np.array([row])), role, run.max_events)
            for row, role in zip([*query_indices, *displayed_matches], roles, strict=True)
        ]
    query = "".join(f" {'+' if term.sign > 0 else '-'} {term.user_id}" for term in terms).removeprefix(" + ")
    return SearchResult(query, ranking, histories)


def _find_user_row(users: Dataset, term: _QueryTerm) -> int:
    user_ids = users.samples.user_ids
    # A command-line argument that is not UTF-8 contains surrogates, which Arrow rejects.
    row = pc.index(user_ids, term.user_id.encode(errors="backslashreplace").decode()).as_py()
    if row < 0:
        table_name = "samples" if users.config.samples else "sources"
        raise InputError(
            f"{term.role}: {term.user_id!r} is not in the run's {table_name}; "
            f"pass a user id such as {user_ids[0].as_py()!r}"
        )
    return row


def _summarize_history(dataset: Dataset, role: str, max_events: int) -> UserHistory:
    """Summarise the events from which the embedding of the dataset's only sample is computed."""
    store = dataset.store
    events = gather_sample_sequences(store, dataset.user_indices, dataset.samples.cutoff_times, max_events)
    timestamp_kind = next(filter(None, store.timestamp_kinds.values()), None)
    sources = {
        source.fitted.name: _summarize_events(
            source, events.row_indices[events.source_indices == index], timestamp_kind
        )
        for index, source in enumerate(store.sources)
    }
    return UserHistory(role, dataset.samples.user_ids[0].as_py(), sources)


def _summarize_events(source: StoredSource, rows: np.ndarray, timestamp_kind: TimestampKind | None) -> SourceHistory:
    first_row = rows.min() if len(rows) else 0
    last_row = rows.max(initial=0)
    events = source.values[first_row : last_row + 1].take(rows - first_row)  # unsliced, `take` concatenates all chunks
    latest_times = []
    if source.read_options.has_time:
        timestamps = source.time[rows[-_LATEST_EVENT_COUNT:]]
        latest_times = _format_times(timestamps, timestamp_kind, source.read_options.timezone)
    history = SourceHistory(len(rows), latest_times, {}, {})
    for field in source.fitted.declared_fields:
        values = events[field.name].to_pylist()
        history.latest_values[field.name] = [field.plugin.show(value) for value in values[-_LATEST_EVENT_COUNT:]]
        history.typical_values[field.name] = _format_typical_values(field.plugin, values)
    return history


def _format_times(timestamps: np.ndarray, timestamp_kind: TimestampKind | None, timezone: str | None) -> list[str]:
    if timestamp_kind == TimestampKind.COUNTER:
        return [f"{timestamp / MICROSECONDS_PER_SECOND:.15g}" for timestamp in timestamps]
    display_timezone = (timezone or "UTC") if timestamp_kind == TimestampKind.ZONED else None
    datetimes = pa.array(timestamps, pa.timestamp("us", display_timezone)).to_pylist()
    return [f"{value:%Y-%m-%d %H:%M %Z}".strip().replace(" 00:00", "") for value in datetimes]


def _format_typical_values(field: Field, values: list[Any]) -> list[str]:
    """Return the median of a numeric or time field, or otherwise the most frequent values with their rates."""
    present_values = [value for value in values if value is not None]
    if present_values and field.reads in ("number", "time"):
        return [f"median {field.show(median_low(present_values))}"]
    top_values = Counter(values).most_common(_TOP_VALUE_COUNT)
    return [f"{count / len(values):.0%} {truncate_value(field.show(value))}" for value, count in top_values]
