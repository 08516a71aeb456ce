import numpy as np
import pyarrow as pa
import pytest

from autorisk.utils.k_anonymity import find_public_values

FULL_NAMES = [
    f"{first_name} {surname}"
    for first_name in ("Anna", "Zorka", "Omar", "Ilka", "Tadeo")
    for surname in ("Novak", "Quist")
]


def list_public_values(column_name, values, users_per_value, user_count=5000, user_ids=()):
    counts = np.broadcast_to(users_per_value, len(values))
    mask = find_public_values(column_name, pa.array(values), counts, user_count, pa.array(user_ids, pa.string()))
    return [value for value, is_public in zip(values, mask, strict=True) if is_public]


@pytest.mark.parametrize("column_name", ["x", "type", "payee", "item"])
def test_find_public_values_excludes_frequent_personal_values(column_name):
    values = ["+1 (202) 555-0134", "4111 1111 1111 1111", "DE89370400440532013000", "****1234", "zq@example.com"]
    values += ["Anna Quist", "NOVAK, ANNA", "Mrs Quist", "12 Elm Street", "Rosenweg 4", "AC017", "a3f9c2e1bd7f4a6c"]
    values += ["Airtime +447700900001", "٠٧٧٠٠٩٠٠٠٠١"]
    assert list_public_values(column_name, values, 4000, user_ids=["AC017"]) == []


@pytest.mark.parametrize("column_name", ["x", "type", "item", "memo", "商品"])
@pytest.mark.parametrize("value", ["Thandeka Oyelaran", "Okonkwo", "Ёлкина", "欧阳丹", "สมชาย", "Frozen Pizza"])
def test_find_public_values_requires_20_users_in_any_column(column_name, value):
    values = ["rent", "card", "fuel", value]
    assert list_public_values(column_name, values, [900, 900, 900, 19]) == values[:3]
    assert list_public_values(column_name, values, [900, 900, 900, 20]) == values


def test_find_public_values_threshold_of_phrases_grows_with_user_count():
    values = ["Thandeka Oyelaran", "City Water", "com.example.app"]
    assert list_public_values("x", values, [199, 200, 20], 200_000) == values[1:]


@pytest.mark.parametrize(
    ("column_name", "values", "users_per_value"),
    [
        ("app_name_encoded", [str(number) for number in range(0, 400_000, 1000)], 3),
        ("x", [str(number) for number in range(400)], 3),
        ("income", ["(10000.0, 20000.0]", "20000-30000", "2024-03-01"], 20),
    ],
)
def test_find_public_values_includes_codes_and_ranges(column_name, values, users_per_value):
    user_ids = [str(number) for number in range(150)]
    assert list_public_values(column_name, values, users_per_value, 150, user_ids) == values


def test_find_public_values_thresholds_for_short_codes_and_names():
    values = ["95588", "HDFC-BK", "70123", "City Water", "Zorka Quist"]
    user_ids = [str(number) for number in range(100_000)]
    public_values = list_public_values("sender", values, [3000, 25, 4, 3000, 60], 100_000, user_ids)
    assert public_values == ["95588", "HDFC-BK", "City Water"]


def test_find_public_values_detects_person_column_by_values():
    assert list_public_values("c3", FULL_NAMES, 100) == []
    assert list_public_values("c3", ["王小明", "李华", "张伟", "欧阳丹"], 100) == []
    sparse_ids = [str(number) for number in range(100, 5000, 70)]
    assert list_public_values("c3", sparse_ids, 100, user_ids=sparse_ids) == []
