import pandas as pd
import pyarrow as pa
import pytest

import autorisk
from autorisk import InputError
from tests.fixtures.builders import make_source_config, read_source_events
from tests.io.helpers import STATEMENT_CSV, STATEMENT_ROWS, get_field_values, read_rows


def test_read_applies_join_and_where():
    frame = pd.DataFrame({"user": [1, 1, 1, 1], "item": [5, 6, 7, 5], "ok": [True, True, True, False]})
    join = {"path": pd.DataFrame({"item": ["5", "6.0"], "kind": ["milk", "tea"]}), "key": "item"}
    events = read_source_events(frame, join=join, where={"ok": ["TRUE"]})
    assert get_field_values(events, "kind") == ["milk", "tea", None]
    assert autorisk.check(make_source_config(frame, join=join)).sources[0].unmatched_row_count == 1


def test_join_accepts_key_lists():
    join = {"path": pd.DataFrame({"item": ["5", "6.0"], "kind": ["milk", "tea"]}), "key": "item"}
    events = read_source_events(pa.table({"user": [1], "item": [[6, 5]]}), join=join)
    assert get_field_values(events, "kind") == ["tea", "milk"]


def test_join_rejects_duplicate_keys():
    join = {"path": pd.DataFrame({"item": [5, 5], "kind": ["a", "b"]}), "key": "item"}
    with pytest.raises(InputError, match="row 2: column 'item' has '5', more than once"):
        read_source_events(pd.DataFrame({"user": [1], "item": [5]}), join=join)


def test_read_requires_skip_for_missing_user(write_file):
    path = write_file(STATEMENT_CSV.replace("u1,", ",2024-03-01,pos,9\nu9,,Opening balance,9\nu1,"))
    with pytest.raises(InputError, match=r'`skip: \{user: ""\}`'):
        read_rows(path)
    assert read_rows(path, skip={"user": None, "kind": ["Opening balance"]}) == STATEMENT_ROWS
