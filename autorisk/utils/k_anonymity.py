"""K-anonymity thresholds for the values and words that a model stores. Values below them become `[UNK]`.

A stored value can be read from the model, or confirmed by a dictionary attack if it is hashed. Values that may
identify a person are therefore not stored in any form. No list can recognize names in every language, so the main rule
is the number of users that share a value:

    a short code, which can be no name or phone number            the field's `min_count`
    any other value, and a word of a text                         `MIN_USERS_PER_VALUE`
    several words, as in a full name                              also `_MIN_USER_FRACTION_PER_PHRASE` of all users
    a possible name in a column of people                         `MIN_USERS_PER_NAME`
    a user id, long number, e-mail address, name or street        never stored
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from autorisk.utils.personal_data import (
    find_personal_values,
    has_many_names,
    is_item_column,
    is_person_column,
    match_regex,
    match_user_ids,
)

MIN_USERS_PER_VALUE = 20  # More than the number of accounts of one customer or family.
MIN_USERS_PER_NAME = 1000
_DEFAULT_MIN_USERS = 3
_UNREACHABLE_USER_COUNT = np.iinfo(np.int64).max
_MIN_USER_FRACTION_PER_PHRASE = 0.001
_MIN_VALUES_FOR_DENSITY_TEST = 10
_PHRASE_PATTERN = r"[\pL\pM][.,]* +\pL|\p{Han}{2}|\p{Hangul}{2}|\d \pL|\pL \d"
_SHORT_CODE_PATTERN = r"^[A-Za-z]?[-_]?\d{0,4}$"
_ITEM_NUMBER_PATTERN = r"^\d{1,6}$"  # Shorter than a phone number.


@dataclass
class ValueCounts:
    """The distribution of one column's values over users.

    Attributes:
        values: Distinct strings. The least frequent may be omitted.
        users_per_value: The number of users with each of `values`.
        user_count: The total number of users.
        pair_count: The number of distinct (user, value) pairs, including those of omitted values.
    """

    values: pa.Array
    users_per_value: np.ndarray
    user_count: int
    pair_count: int


def compute_min_group_size(user_count: int, min_users: int) -> int:
    """Return `MIN_USERS_PER_VALUE`, capped at a quarter of `user_count` but at least `min_users`.

    A `min_users` of 1 disables the threshold.
    """
    if min_users == 1:
        return 1
    return max(min_users, min(MIN_USERS_PER_VALUE, -(-user_count // 4)))


def find_public_values(
    column_name: str, values: pa.Array, users_per_value: np.ndarray, user_count: int, user_ids: pa.Array | None = None
) -> np.ndarray:
    """Return a mask of the `values` that may be stored or displayed.

    Args:
        column_name: The column's name, which indicates the type of its content.
        values: All distinct strings of the column.
        users_per_value: The number of users with each of `values`.
        user_count: The total number of users.
        user_ids: Ids that must not be disclosed if they occur in `values`.
    """
    if user_ids is None:
        user_ids = pa.array([], pa.string())
    counts = ValueCounts(values, users_per_value, user_count, int(users_per_value.sum()))
    return users_per_value >= compute_required_user_counts(column_name, counts, user_ids, _DEFAULT_MIN_USERS)


def compute_required_user_counts(
    column_name: str, counts: ValueCounts, user_ids: pa.Array, min_users: int
) -> np.ndarray:
    """Return for each of `counts.values` the number of users that must share it before it may be stored.

    Args:
        column_name: The column's name, which indicates the type of its content.
        counts: The column's values and their frequencies.
        user_ids: Ids that must not be disclosed if they occur among the values.
        min_users: The threshold for ordinary values.
    """
    values = counts.values
    required_counts = np.full(len(values), min_users)
    if not len(values):
        return required_counts
    min_group_size = compute_min_group_size(counts.user_count, min_users)
    required_counts[~match_regex(values, _SHORT_CODE_PATTERN)] = min_group_size
    is_phrase = match_regex(values, _PHRASE_PATTERN)
    if min_users > 1:  # The number of people with a common name grows with the population.
        phrase_user_count = min(MIN_USERS_PER_NAME, int(_MIN_USER_FRACTION_PER_PHRASE * counts.user_count))
        required_counts[is_phrase] = max(min_group_size, phrase_user_count)

    contains_people = is_person_column(column_name) or has_many_names(values)
    if contains_people:
        has_one_value_per_user = 0.5 <= counts.pair_count / counts.user_count <= 1.5
        # Many users have only one sender, so a number is a short code even if each user has one value.
        may_be_name = (has_one_value_per_user | is_phrase) & ~match_regex(values, r"^\d+$")
        required_counts = np.where(may_be_name & (min_users > 1), max(MIN_USERS_PER_NAME, min_users), min_group_size)
    is_identifying = find_personal_values(values) | _find_user_id_values(counts, user_ids, contains_people)
    required_counts[is_identifying] = _UNREACHABLE_USER_COUNT
    if is_item_column(column_name):
        required_counts[match_regex(values, _ITEM_NUMBER_PATTERN)] = min_users
    return required_counts


def _find_user_id_values(counts: ValueCounts, user_ids: pa.Array, contains_people: bool) -> np.ndarray:
    """Return a mask of the values that are user ids.

    A short value can equal a user id by coincidence, so it counts only if the column as a whole contains user ids.
    """
    is_match = match_user_ids(counts.values, user_ids)
    is_short = match_regex(counts.values, r"^(\d{1,6}|..?)$")
    contains_user_ids = (
        contains_people
        or (is_match & ~is_short).any()
        or (is_match.mean() > 0.9 and _are_user_ids_sparse(counts.values, user_ids))
    )
    return is_match & (~is_short | (contains_user_ids & (counts.users_per_value < MIN_USERS_PER_NAME)))


def _are_user_ids_sparse(values: pa.Array, user_ids: pa.Array) -> bool:
    """Return whether user ids cover under half of the range of `values`, so that matches are no coincidence."""
    numbers = _parse_short_integers(values)
    if len(numbers) < _MIN_VALUES_FOR_DENSITY_TEST:
        return False
    numeric_ids = _parse_short_integers(user_ids)
    min_number = numbers.min()
    max_number = numbers.max()
    id_count = np.count_nonzero((min_number <= numeric_ids) & (numeric_ids <= max_number))
    return bool(id_count < (max_number - min_number) / 2)


def _parse_short_integers(texts: pa.Array) -> np.ndarray:
    return texts.filter(match_regex(texts, r"^\d{1,6}$")).cast(pa.int64()).to_numpy()
