"""Markdown tables for docs/benchmarks.md."""

from collections.abc import Iterable, Mapping, Sequence


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table that ends with a newline."""
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:], ""])


def format_columns(title: str, columns: Mapping[str, Mapping[str, object]]) -> str:
    """Return the table of `columns[column_name][row_name]`. All columns have the row names of the first."""
    row_names = next(iter(columns.values()))
    rows = ([name, *(column[name] for column in columns.values())] for name in row_names)
    return format_table([title, *columns], rows)
