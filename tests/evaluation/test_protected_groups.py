import pandas as pd
import pyarrow as pa

from autorisk.evaluation.protected_groups import assign_groups

USER_IDS = pa.array([f"u{index}" for index in range(300)])


def test_assign_groups_hides_personal_values():
    values = pd.Series(["Native American", "Anna Smith", "+44 7700 900123", "U123", "White", None] * 50)
    assert assign_groups("ethnicity", values, USER_IDS).names == ["(missing)", "(other)", "native american", "white"]


def test_assign_groups_rounds_quartile_edges():
    phone_numbers = pd.Series([str(447700900123 + 1_000_003 * index) for index in range(299)] + [None])
    assert not any("900123" in name for name in assign_groups("phone", phone_numbers, USER_IDS).names)
