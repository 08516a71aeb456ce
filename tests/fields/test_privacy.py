"""Fitted fields store ordinary values, and no values that may identify a person."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import autorisk
from autorisk.fields.tokens import MISSING_TOKEN, UNKNOWN_TOKEN
from tests.fixtures.builders import ALL_FIELDS, TINY_OVERRIDES, make_random_events, make_source_config
from tests.fixtures.stores import build_test_store

PAYEE_NAMES = ["Anna Novak", "Anna Quist", "Zorka Novak", "Zorka Quist"]


def test_fit_excludes_personal_values_shared_by_four_accounts(tmp_path):
    rng = np.random.default_rng(0)
    account_ids = np.array([f"AC{index:03}" for index in range(200)])
    account_indices = np.repeat(np.arange(200), 30)
    customer_indices = account_indices // 4
    surnames = np.array([f"Zq{first}{second}" for first in "abcdefghij" for second in "vwxyz"])
    events = pd.DataFrame(
        {
            "user": account_ids[account_indices],
            "c1": surnames[customer_indices],
            "c2": rng.choice(account_ids, len(account_indices)),
            "c3": rng.choice(["+1 202 555 0134", "95588"], len(account_indices)),
            "memo": [f"rent from {surnames[index]} to {PAYEE_NAMES[index % 4]}" for index in customer_indices],
        }
    )
    field_specs = {
        "c1": "category",
        "c2": "category",
        "c3": "category",
        "memo": "text",
        "public": {"kind": "category", "column": "c3", "personal": False},
        "private": {"kind": "category", "column": "c3", "personal": True},
    }
    store = build_test_store(make_source_config(events, field_specs), tmp_path)
    surname, payee, sender, memo, public, private = store.schema[0].fields

    assert [len(field.state["hashes"]) for field in (surname, payee, sender, public, private)] == [0, 0, 1, 2, 0]
    phone_token, short_code_token = sender.plugin.encode(pa.array(["+1 202 555 0134", "95588"])).values.tolist()
    assert phone_token == UNKNOWN_TOKEN
    names = [sender.plugin.name_of(token) for token in (MISSING_TOKEN, UNKNOWN_TOKEN, short_code_token)]
    assert names == [None, None, "95588"]
    subwords = {memo.plugin.name_of(token) for token in range(memo.plugin.tokens)} - {None}
    assert {"rent", "from", "to"} <= subwords
    assert all(len(subword) == 1 or subword in "rent from to" for subword in subwords)


@pytest.mark.integration
def test_model_directory_excludes_private_values(tmp_path):
    events = make_random_events()
    events["user"] = "customer-" + events.user
    events["card"] = "4111 1111"
    events.loc[::2, ["kind", "note"]] = ["+1 555-867-5309", "call 5558675309 or 555 867 5309, code 482913"]
    events.loc[events.user == "customer-u3", ["kind", "note"]] = ["zanzibar", "meet me in zanzibar 鳳"]
    row_filter = {"User": events.user.unique().tolist(), "card": ["4111 1111"]}
    config = make_source_config(events, ALL_FIELDS, time="time", where=row_filter)
    run = autorisk.train(config, tmp_path / "run", TINY_OVERRIDES)

    paths = list(run.model_directory.rglob("*.*"))
    content = b" ".join(path.read_bytes() for path in paths)
    assert {path.suffix for path in paths} == {".json", ".safetensors", ".md"}
    assert b'"rent"' in content
    private_numbers = ["4111 1111", "867-5309", "8675309", '"5309"', '"867"', "482913"]
    for private_value in [*private_numbers, "zanz", "鳳", "customer-", str(tmp_path)]:
        assert private_value.encode() not in content
