import numpy as np
import pytest

from tests.io.helpers import AMOUNT_FIELDS, read_rows, read_with_formats


def make_statement(user, day_count, newest_first):
    """Return two rows for each day, whose amounts ascend in time."""
    rows = [(user, f"2024-03-{1 + index // 2:02}", index) for index in range(2 * day_count)]
    return rows[::-1] if newest_first else rows


def read_amounts(rows, trained_formats=None, **source_keys):
    columns = dict(zip(["user", "time", "amount"], zip(*rows, strict=True), strict=True))
    events, formats = read_with_formats(columns, AMOUNT_FIELDS, trained_formats, **source_keys)
    return events["f0"].to_pylist(), formats


def test_statements_of_opposite_directions_in_one_directory(write_file, tmp_path):
    for user, newest_first in [("a", False), ("b", True)]:
        lines = [f"{time},{amount}" for _, time, amount in make_statement(user, 5, newest_first)]
        write_file("\n".join(["time,amount", *lines]), f"all/{user}.csv")
    assert [row[2] for row in read_rows(tmp_path / "all", AMOUNT_FIELDS, user="filename")] == [*range(10)] * 2


def test_configured_direction_is_never_overridden():
    assert read_amounts(make_statement("a", 6, True), newest_first=False)[0][:4] == [1, 0, 3, 2]


@pytest.mark.parametrize("newest_first", [False, True])
def test_short_request_has_training_direction(newest_first):
    _, formats = read_amounts(make_statement("a", 3, newest_first))
    assert read_amounts(make_statement("b", 1, newest_first), formats)[0] == [0, 1]


def test_order_of_user_is_independent_of_batch():
    rng = np.random.default_rng(0)
    for _ in range(20):
        _, formats = read_amounts(make_statement("a", rng.integers(1, 4), rng.random() < 0.5))
        statements = [make_statement(f"u{index}", rng.integers(1, 9), rng.random() < 0.5) for index in range(5)]
        expected = [amount for statement in statements for amount in read_amounts(statement, formats)[0]]
        assert read_amounts([row for statement in statements for row in statement], formats)[0] == expected
