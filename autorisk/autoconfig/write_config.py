"""Generation of a commented YAML config, in which each line that could not be inferred is marked."""

import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

from autorisk.autoconfig.infer_roles import TableRoles, assign_roles
from autorisk.autoconfig.infer_snapshots import infer_snapshot_time
from autorisk.autoconfig.infer_times import combine_time_columns, find_cutoff_candidates, infer_event_time
from autorisk.autoconfig.render_samples import render_sample_columns
from autorisk.autoconfig.render_source import render_source
from autorisk.autoconfig.table_discovery import read_tables
from autorisk.autoconfig.yaml_lines import (
    REVIEW_MARKER,
    format_list,
    format_scalar,
    indent_lines,
    render_table_keys,
    render_time_keys,
)
from autorisk.errors import InputError
from autorisk.io.parsing.timestamps import TimestampKind
from autorisk.utils.temporary_directory import create_temporary_directory

logger = logging.getLogger(__name__)

_HEADER = "# Guessed by `autorisk init`. Paths are relative to this file. `autorisk check` shows how it is read."


def generate_config(files: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], encoding: str = "utf-8") -> str:
    """Infer a config from the first rows of each table, and log a warning for each line that needs review.

    Args:
        files: Paths of files or directories, globs, or database URLs.
        encoding: The character encoding of text files.

    Returns:
        The config as commented YAML. Its comments do not quote unreadable values, which may be personal.
    """
    is_single_argument = isinstance(files, str | os.PathLike) or hasattr(files, "columns")
    arguments: list[Any] = [files] if is_single_argument else list(files)  # type: ignore[arg-type]
    if not arguments or not all(isinstance(argument, str | os.PathLike) and argument for argument in arguments):
        raise InputError("files: give the path of at least one table of events; save a table in memory as Parquet")
    paths = list(dict.fromkeys(map(os.fspath, arguments)))

    lines = [_HEADER]
    with create_temporary_directory() as temporary_directory:
        tables, unreadable_tables = read_tables(paths, encoding, temporary_directory)
        for path, table_name in unreadable_tables:
            location = f"{format_scalar(table_name)} of {format_scalar(path)}"
            lines.append(f"# Not used: {location}. It is empty or cannot be read.")
        lines += _render_config(assign_roles(tables))
    for line_number, line in enumerate(lines, 1):
        if REVIEW_MARKER in line:
            logger.warning("line %d: %s", line_number, " ".join(line.replace("#", "").split()))
    return "\n".join([*lines, ""])


def _render_config(roles: TableRoles) -> Iterator[str]:
    for table in roles.unused:
        name = format_scalar(table.name)
        yield f"# Not used: {name}. No column looks like the user, and it is no source's only lookup."
    samples = roles.samples
    snapshot_times = {table: infer_snapshot_time(table, roles.user_columns[table]) for table in roles.sources}
    event_times = {
        table: combine_time_columns(table, snapshot_time) if snapshot_time else infer_event_time(table)
        for table, snapshot_time in snapshot_times.items()
    }
    cutoff_candidates, is_cutoff_certain = find_cutoff_candidates(samples) if samples else ([], False)
    cutoff = combine_time_columns(samples, cutoff_candidates[0]) if samples and is_cutoff_certain else None
    needs_timezone = any(
        time and time.combined.timestamp_kind is TimestampKind.ZONED for time in [cutoff, *event_times.values()]
    )

    yield "sources:"
    table_names = [table.name for table in roles.sources]
    for number, table in enumerate(roles.sources, 1):
        source_name = f"{table.name}_{number}" if table_names.count(table.name) > 1 else table.name
        yield f"  {format_scalar(source_name)}:"
        is_snapshot = snapshot_times[table] is not None
        source_lines = render_source(
            table, roles, event_times[table], is_snapshot, bool(cutoff_candidates), needs_timezone
        )
        yield from indent_lines(source_lines, level=2)
    if not samples:
        yield "# No table looks like samples, so there are no labels and no cut-offs: each user's every event is seen."
        return

    yield "samples:"
    user_column = roles.user_columns[samples]
    yield from indent_lines(render_table_keys(samples, user_column))
    if cutoff:
        yield from indent_lines(render_time_keys("as_of", cutoff, needs_timezone))
    elif cutoff_candidates:
        # CHOOSE_ONE is not a column, so every command rejects the config until the user replaces it.
        comment = f"when you decided. A later date leaks: {format_list(cutoff_candidates)}"
        yield f"  as_of: CHOOSE_ONE    # {REVIEW_MARKER}: {comment}"
    elif any(event_times.values()):
        yield f"  # as_of:    # {REVIEW_MARKER}: no column says when you decided, so even events after it are seen"
    key_columns = [user_column, *(cutoff.columns if cutoff else cutoff_candidates)]
    yield from indent_lines(render_sample_columns([column for column in samples.columns if column not in key_columns]))
    if cutoff_candidates:
        yield "# split: {oot_from: 2024-07-01}    # your date, to test out of time; without it, by cross-validation"
