"""The result of `autorisk similar` and `autorisk analogy`, and its rendering in a terminal or a notebook."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.jupyter import JupyterMixin
from rich.table import Table
from rich.text import Text

_MAX_VALUE_LENGTH = 80
# Control characters, line separators and bidirectional formatting marks.
_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


@dataclass
class Match:
    """A retrieved user, with the cosine similarity of their embedding to the query."""

    user: str
    similarity: float
    id: str | None = None
    as_of: datetime | float | None = None


@dataclass
class SourceHistory:
    """A formatted summary of one user's events in one source."""

    event_count: int
    latest_times: list[str]  # empty if the source has no times
    latest_values: dict[str, list[str]]  # by field, in event order
    typical_values: dict[str, list[str]]  # by field, over all events: the most frequent values, or the median


@dataclass
class UserHistory:
    """The events of a query user or of a match, by source. `role` is the column heading, such as `A` or `match 1`."""

    role: str
    user: str
    sources: dict[str, SourceHistory]


@dataclass
class SearchResult(JupyterMixin):
    """The result of a nearest-neighbour search. It renders as the ranking, followed by the histories side by side."""

    query: str
    ranking: list[Match]
    histories: list[UserHistory]  # of the query users, followed by those of the best matches

    def as_json(self) -> list[dict[str, Any]]:
        """Return the ranking as JSON values, without the keys that are None."""
        return [
            {
                key: value.isoformat() if isinstance(value, datetime) else value
                for key, value in asdict(match).items()
                if value is not None
            }
            for match in self.ranking
        ]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        yield _escape_lines(f"Nearest to {self.query}", style="bold")
        yield self._build_ranking_table() if self.ranking else Text("The run has no other users.")
        for source_name in self.histories[0].sources:
            yield Text()
            yield _escape_lines(source_name, style="bold")
            yield self._build_source_table(source_name)

    def _build_ranking_table(self) -> Table:
        matches = self.as_json()
        keys = [key for key in ("user", "id", "as_of") if any(key in match for match in matches)]
        table = _create_table(["match", "similarity", *keys], box=None)
        for rank, match in enumerate(matches, 1):
            key_values = [_escape_lines(str(match.get(key, ""))) for key in keys]
            table.add_row(str(rank), f"{match['similarity']:.4f}", *key_values)
        return table

    def _build_source_table(self, source_name: str) -> Table:
        headers = [_escape_lines(history.role, history.user) for history in self.histories]
        table = _create_table(["", *headers], box=box.SQUARE, show_lines=True)
        sources = [history.sources[source_name] for history in self.histories]
        table.add_row("events", *(f"{source.event_count:,}" for source in sources))
        if any(source.latest_times for source in sources):
            times = [_format_numbered_list(source.latest_times) for source in sources]
            table.add_row(_escape_lines("time", "latest"), *times)
        for field in sources[0].latest_values:
            typical_values = [_escape_lines(*source.typical_values[field]) for source in sources]
            latest_values = [_format_numbered_list(source.latest_values[field]) for source in sources]
            table.add_row(_escape_lines(field, "usual"), *typical_values)
            table.add_row(_escape_lines(field, "latest"), *latest_values)
        return table


def truncate_value(value: str) -> str:
    """Truncate `value` to `_MAX_VALUE_LENGTH` characters and an ellipsis."""
    return value if len(value) <= _MAX_VALUE_LENGTH else value[:_MAX_VALUE_LENGTH] + "…"


def _create_table(headers: list[Any], **table_options: Any) -> Table:
    table = Table(**table_options)
    for header in headers:
        table.add_column(header, overflow="fold")
    return table


def _format_numbered_list(values: list[str]) -> Text:
    """Number the values, so that the fields of one event can be matched even where long values wrap."""
    return _escape_lines(*(f"{number}. {truncate_value(value)}" for number, value in enumerate(values, 1)))


def _escape_lines(*lines: str, style: str = "") -> Text:
    """Join untrusted lines into text that is neither parsed as markup nor contains terminal control sequences."""
    escaped_lines = (_CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], line) for line in lines)
    return Text("\n".join(escaped_lines), style)
