"""Finding the recurring amounts of a text field.

Numbers are grouped by the words next to them. A group is an amount if enough users share it and its values are not
codes. Groups with the same keyword are merged if their values agree, as `new balance` and `your balance` do and
`loan balance` does not.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from autorisk.data.text_amounts.affixes import MAX_CONTEXT_WORDS
from autorisk.data.text_amounts.candidates import Candidates, Context, find_candidates, measure_word
from autorisk.data.text_amounts.extractor import AmountExtractor

_MAX_USERS = 3000
_MAX_TEXTS = 60_000
_MAX_NAMED_FIELDS = 16
_MAX_POSITIONAL_FIELDS = 4
_MIN_NAMED_RATE = 0.002  # the fraction of the texts that must have a context
_MIN_POSITIONAL_RATE = 0.01
_MIN_KEYWORD_LENGTH = 5
_MIN_PAIR_COUNT = 20
_MAX_COOCCURRENCE_RATE = 0.05
_MAX_STEP_RATIO = 1.3  # the step between two groups, relative to the step within them
_MAX_PERSISTENT_RATIO = 0.6  # the step within a user, relative to the difference between users
_MAX_MEDIAN_RATIO = 4


@dataclass
class _Group:
    """The numbers of one or more contexts, of which the first is the most frequent. `rows` index the candidates."""

    contexts: list[Context]
    rows: np.ndarray


def fit_amount_extractor(
    text_field: str,
    texts: pa.Array,
    user_indices: np.ndarray,
    min_users: int,
    is_public_word: Callable[[str], bool],
    reserved_names: Collection[str],
) -> AmountExtractor:
    """Find the recurring amounts in `texts`. The result has no field if there are none.

    Args:
        text_field: The name of the text field, which prefixes the names of its amounts.
        texts: Training texts, sorted by user and time. `sample_text_rows` selects enough of them.
        user_indices: The user of each text.
        min_users: The number of users that must share a context.
        is_public_word: Returns whether a word may be stored in the model.
        reserved_names: The names of the source's other fields.
    """
    candidates = find_candidates(texts)
    users = user_indices[candidates.text_indices]

    def is_frequent(rows: np.ndarray, min_rate: float) -> bool:
        return len(rows) >= min_rate * len(texts) and len(np.unique(users[rows])) >= min_users

    def is_usable(context: Context, rows: np.ndarray) -> bool:
        return is_frequent(rows, _MIN_NAMED_RATE) and all(map(is_public_word, context.words))

    groups = [group for group in _group_by_context(candidates, is_usable) if _is_amount(group.rows, candidates, users)]
    names = list(reserved_names)
    phrases_by_field = {}
    for group in _merge_groups(groups, candidates, users)[:_MAX_NAMED_FIELDS]:
        names.append(_choose_name(text_field, _list_labels(group.contexts[0]), names))
        phrases_by_field[names[-1]] = [context.to_phrase() for context in group.contexts]

    field_indices = AmountExtractor(text_field, phrases_by_field, []).assign_fields(candidates)
    positional_fields: list[str] = []
    for position in range(_MAX_POSITIONAL_FIELDS):
        if not is_frequent(np.flatnonzero(field_indices == len(phrases_by_field) + position), _MIN_POSITIONAL_RATE):
            break
        positional_fields.append(_choose_name(text_field, ["other_amount"], names + positional_fields))
    return AmountExtractor(text_field, phrases_by_field, positional_fields)


def sample_text_rows(user_indices: np.ndarray) -> np.ndarray:
    """Return about `_MAX_TEXTS` rows: the latest consecutive texts of evenly spaced users."""
    _, user_codes, text_counts = np.unique(user_indices, return_inverse=True, return_counts=True)
    if len(user_indices) <= _MAX_TEXTS:
        return np.arange(len(user_indices))
    texts_per_user = _MAX_TEXTS // min(len(text_counts), _MAX_USERS)
    stride = max(1, int(np.minimum(text_counts, texts_per_user).sum()) // _MAX_TEXTS)
    later_text_counts = text_counts.cumsum()[user_codes] - 1 - np.arange(len(user_indices))
    return np.flatnonzero((user_codes % stride == 0) & (later_text_counts < texts_per_user))


def _group_by_context(candidates: Candidates, is_usable: Callable[[Context, np.ndarray], bool]) -> list[_Group]:
    """Group the numbers by the longest usable part of their context."""
    order = np.argsort(candidates.context_indices, kind="stable")
    context_indices, starts = np.unique(candidates.context_indices[order], return_index=True)
    pending = {
        candidates.contexts[index]: [rows]
        for index, rows in zip(context_indices, np.split(order, starts)[1:], strict=True)
    }
    groups = []
    for word_count in range(MAX_CONTEXT_WORDS, 0, -1):
        for context in [context for context in pending if len(context.words) == word_count]:
            rows = np.sort(np.concatenate(pending.pop(context)))
            if is_usable(context, rows):
                groups.append(_Group([context], rows))
            else:
                pending.setdefault(context.truncate(word_count - 1), []).append(rows)
    return groups


def _is_amount(rows: np.ndarray, candidates: Candidates, users: np.ndarray) -> bool:
    """Return whether the numbers are money or another quantity, and not codes or account numbers."""
    values = np.abs(candidates.values[rows])
    if np.mean(candidates.has_currency[rows]) >= 0.5:
        return True
    if len(np.unique(values)) < 3:  # A constant, such as the number of a hotline.
        return False
    if np.mean(candidates.has_separator[rows]) >= 0.5:
        return True
    if np.mean(values < 1000) >= 0.95 and np.mean(values < 100) >= 0.1:  # A count, such as days overdue.
        return True

    changes = np.diff(values)[np.diff(users[rows]) == 0]
    is_user_id = len(changes) >= _MIN_PAIR_COUNT and np.mean(changes == 0) > 0.9
    is_serial_number = len(changes) >= _MIN_PAIR_COUNT and np.mean(changes > 0) > 0.9
    if is_user_id or is_serial_number:
        return False
    # Codes have one length and uniform digits. Amounts span several lengths and follow Benford's law, or are round.
    positive_values = values[values >= 1]
    exponents = np.log10(positive_values).astype(int)
    is_common_length = np.bincount(exponents, minlength=1) >= 0.05 * len(values)
    if (is_common_length[1:] & is_common_length[:-1]).any() and np.mean(positive_values < 4 * 10.0**exponents) > 0.42:
        return True
    if np.mean(values % 10 == 0) > 0.9:
        return True
    magnitudes = np.arcsinh(values)
    steps = np.abs(np.diff(magnitudes))[np.diff(users[rows]) == 0]
    return len(steps) >= _MIN_PAIR_COUNT and 0 < np.median(steps) < _MAX_PERSISTENT_RATIO * _compute_spread(magnitudes)


def _merge_groups(groups: list[_Group], candidates: Candidates, users: np.ndarray) -> list[_Group]:
    """Merge each group into the largest one that is the same quantity. Return the result, the largest first."""
    merged_groups: list[_Group] = []
    for group in sorted(groups, key=lambda group: (-len(group.rows), group.contexts)):
        for target in merged_groups:
            is_related = _share_keywords(group.contexts[0], target.contexts[0])
            if is_related and _is_same_quantity(group.rows, target.rows, candidates, users):
                target.contexts += group.contexts
                target.rows = np.union1d(target.rows, group.rows)
                break
        else:
            merged_groups.append(group)
    return sorted(merged_groups, key=lambda group: -len(group.rows))


def _find_keyword_index(context: Context) -> int:
    """Return the index of the nearest long word, as in `credited with`, or else of the nearest word."""
    return next((index for index, word in enumerate(context.words) if measure_word(word) >= _MIN_KEYWORD_LENGTH), 0)


def _share_keywords(first: Context, second: Context) -> bool:
    """Return whether each context has the keyword of the other, possibly abbreviated."""

    def has_keyword(context: Context, other: Context) -> bool:
        keyword = other.words[_find_keyword_index(other)]
        return any(word.startswith(keyword) or keyword.startswith(word) for word in context.words)

    return has_keyword(first, second) and has_keyword(second, first)


def _is_same_quantity(first: np.ndarray, second: np.ndarray, candidates: Candidates, users: np.ndarray) -> bool:
    """Return whether two sets of candidate rows form one series for each user, or else have a similar scale."""
    shared_texts = np.intersect1d(candidates.text_indices[first], candidates.text_indices[second])
    if len(shared_texts) > _MAX_COOCCURRENCE_RATE * min(len(first), len(second)):
        return False
    rows = np.union1d(first, second)
    is_first = np.isin(rows, first)
    magnitudes = np.arcsinh(candidates.values[rows])
    steps = np.abs(np.diff(magnitudes))
    is_same_user = np.diff(users[rows]) == 0
    is_same_group = is_first[1:] == is_first[:-1]
    steps_between = steps[is_same_user & ~is_same_group]
    steps_within = steps[is_same_user & is_same_group]
    if min(len(steps_between), len(steps_within)) < _MIN_PAIR_COUNT:
        return bool(abs(np.median(magnitudes[is_first]) - np.median(magnitudes[~is_first])) < np.log(_MAX_MEDIAN_RATIO))
    spread = min(_compute_spread(magnitudes[is_first]), _compute_spread(magnitudes[~is_first]))
    max_step = max(_MAX_STEP_RATIO * np.median(steps_within), _MAX_PERSISTENT_RATIO * spread)
    return bool(np.median(steps_between) <= max_step)


def _compute_spread(magnitudes: np.ndarray) -> float:
    """Return the median absolute difference between two values that are drawn at random."""
    return float(np.median(np.abs(magnitudes - np.random.default_rng(0).permutation(magnitudes))))


def _list_labels(context: Context) -> list[str]:
    """Return names for an amount, the shortest first: the words up to its keyword, and then further words."""
    word_counts = range(_find_keyword_index(context) + 1, len(context.words) + 1)
    return ["_".join(context.words[:count][:: -1 if context.is_prefix else 1]) for count in word_counts]


def _choose_name(text_field: str, labels: list[str], used_names: list[str]) -> str:
    """Return the first unused name that one of `labels` gives, or else the last one with a number."""
    numbered_labels = [f"{labels[-1]}_{number}" for number in range(2, len(used_names) + 3)]
    return next(name for label in labels + numbered_labels if (name := f"{text_field}_{label}") not in used_names)
