import pandas as pd
import pyarrow as pa
import pytest

import autorisk
from autorisk import InputError
from autorisk.artifacts.model_directory import load_table_config
from tests.fixtures.builders import TINY_OVERRIDES, make_source_config, read_source_events
from tests.io.helpers import get_field_values, read_array_values

BALANCE_FIELD = {"kind": "amount", "column": "body", "extract": r"balance is Ksh([\d,.]+)"}


def test_extract_every_kind_of_field_from_one_column():
    bodies = [
        "Sent (to ACME) on 25/04/2024. New balance is Ksh1,250.",
        "balance is Ksh7.50, due 03/05/2024",
        "hi",
        None,
    ]
    fields = {
        "balance": BALANCE_FIELD,
        "payee": {"kind": "category", "column": "body", "extract": r"[(]to (?P<name>\w+)\)"},
        "due": {"kind": "time", "column": "body", "extract": r"\d\d/\d\d/\d{4}"},
        "verb": {"kind": "text", "column": "body", "extract": r"(?i)^(sent|paid)"},
        "body": "text",
    }
    events = read_source_events(pa.table({"user": ["u"] * 4, "body": bodies}), fields, unique=["body"])
    assert get_field_values(events, "balance") == [1250, 7.5, None, None]
    assert get_field_values(events, "payee") == ["ACME", None, None, None]
    assert [value and value[:10] for value in get_field_values(events, "due")[:3]] == ["2024-04-25", "2024-05-03", None]
    assert get_field_values(events, "verb") == ["Sent", None, None, None]
    assert get_field_values(events, "body") == bodies


def test_unique_compares_column_and_not_extracted_value():
    table = pa.table({"user": ["u"] * 3, "body": ["A balance is Ksh5", "B balance is Ksh5", "A balance is Ksh5"]})
    assert len(read_source_events(table, {"balance": BALANCE_FIELD}, unique=["body"])) == 2


def test_extract_from_numbers_and_lists():
    assert read_array_values([5411, 5812], {"kind": "category", "extract": r"^\d\d"}) == ["54", "58"]
    apps = [["com.bank.app", "org.game"]]
    assert read_array_values(apps, {"kind": "category", "extract": r"\.(\w+)"}) == ["bank", "game"]


@pytest.mark.parametrize(("pattern", "message"), [("(a)(b)", "2 capturing groups"), ("(?<=a)b", "RE2"), ("a)(", "RE2")])
def test_invalid_pattern(pattern, message):
    with pytest.raises(InputError, match=f"fields.x.extract: .*{message}"):
        read_array_values(["a"], {"kind": "category", "extract": pattern})


@pytest.mark.integration
def test_model_directory_stores_pattern(tmp_path):
    bodies = [f"balance is Ksh{1 + index * 37 % 900},000.00" for index in range(200)]
    table = pd.DataFrame({"user": [index % 20 for index in range(200)], "body": bodies})
    run = autorisk.train(make_source_config(table, {"balance": BALANCE_FIELD}), tmp_path / "run", TINY_OVERRIDES)
    config = load_table_config(run.model_directory)
    assert config.sources["s"].fields["balance"].extract == BALANCE_FIELD["extract"]
