"""Detection of totals, balances and notes among and after the rows of a bank statement."""

import re

from autorisk.io.readers.header_detection import SplitLine, count_nonblank

MAX_FOOTER_SEARCH_LINES = 100

_SUMMARY_LABEL = re.compile(
    r"(?:(?:grand|sub|opening|closing|ending|final|new|available|end|anfangs|neuer|gesamt)[- ]?)?"
    r"(?:totals?|totale|totaal|sum|summe|gesamt|balance|saldo|solde|kontostand|count|合计|总计|合計|итого|всего)\b\W*",
    re.IGNORECASE,
)
# Properties that distinguish a note from data: it has no digit, it has whitespace, or it has three letters in a row.
_TEXT_PROPERTIES = [re.compile(pattern) for pattern in (r"^\D*$", r"\s", r"[^\W\d]{3}")]


def count_footer_lines(lines: list[SplitLine], column_count: int) -> int:
    """Count the trailing `lines` that are blank, totals or notes. A malformed or truncated row is not counted."""
    data_rows = _select_typical_rows(lines, column_count)
    if not data_rows:
        return 0
    footer_count = 0
    while footer_count < len(lines) and _is_footer_line(lines[-1 - footer_count], data_rows, column_count):
        footer_count += 1
    # A blank line and a heading may introduce a narrower summary table, whose lines alone do not look like notes.
    for index in range(len(lines) - footer_count - 2, 0, -1):
        heading = lines[index + 1]
        if len(heading) >= column_count:
            break
        starts_section = not count_nonblank(lines[index]) and count_nonblank(heading)
        if starts_section and _is_footer_line(heading, data_rows, column_count):
            footer_count = len(lines) - index
    return footer_count


def is_subtotal_line(line: SplitLine, column_count: int) -> bool:
    """Return whether `line` has fewer than `column_count` values and starts with a label such as "Subtotal"."""
    return len(line) < column_count and count_nonblank(line) > 0 and _has_summary_label(line)


def _select_typical_rows(lines: list[SplitLine], column_count: int) -> list[SplitLine]:
    """Return the full-width lines with at least the median number of values and without a summary label."""
    full_lines = [line for line in lines if len(line) >= column_count and count_nonblank(line)]
    if not full_lines:
        return []
    median_count = sorted(map(count_nonblank, full_lines))[len(full_lines) // 2]
    return [line for line in full_lines if count_nonblank(line) >= median_count and not _has_summary_label(line)]


def _is_footer_line(line: SplitLine, data_rows: list[SplitLine], column_count: int) -> bool:
    if not count_nonblank(line):
        return True
    column_index, label = _find_first_nonblank(line)
    if column_index >= column_count:
        return False
    is_atypical = _is_atypical_value(label, [row[column_index].strip() for row in data_rows])
    is_summary = bool(_SUMMARY_LABEL.fullmatch(label))
    if len(line) < column_count:
        return is_atypical or is_summary
    lacks_required_value = any(
        not line[index].strip() and all(row[index].strip() for row in data_rows) for index in range(column_count)
    )
    if is_summary:
        return lacks_required_value or (is_atypical and column_count > 2)
    is_note = count_nonblank(line) == 1 and (" " in label or not re.search(r"\w", label))
    return is_atypical and lacks_required_value and (is_note or bool(_SUMMARY_LABEL.search(label)))


def _is_atypical_value(value: str, column_values: list[str]) -> bool:
    """Return whether `value` has a text property that no other value has, and is not a truncation of one."""
    column_values = [other for other in column_values if other]
    if any(other.startswith(value) for other in column_values):
        return False
    return any(pattern.search(value) and not any(map(pattern.search, column_values)) for pattern in _TEXT_PROPERTIES)


def _has_summary_label(line: SplitLine) -> bool:
    _, label = _find_first_nonblank(line)
    return bool(_SUMMARY_LABEL.fullmatch(label))


def _find_first_nonblank(line: SplitLine) -> tuple[int, str]:
    return next((index, value.strip()) for index, value in enumerate(line) if value.strip())
