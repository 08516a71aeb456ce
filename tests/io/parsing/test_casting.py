import uuid
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import autorisk
from autorisk import InputError
from autorisk.io.readers.memory import to_arrow_table
from tests.fixtures.builders import make_source_config, read_source_events
from tests.io.helpers import get_field_values, read_array_values


def test_to_id_matches_across_types():
    config = make_source_config(pd.DataFrame({"user": [7, 1234567890123456789], "kind": ["a", "b"]}))
    config["samples"] = {"path": pd.DataFrame({"user": ["7.0", "1234567890123456789", "007"]}), "user": "user"}
    assert autorisk.check(config).samples.empty_history_count == 1
    config["samples"]["path"] = pd.DataFrame({"user": ["c7"]})
    with pytest.raises(InputError, match="only 0 of its 1 users"):
        autorisk.check(config)


def test_to_id_formats_uuid(tmp_path):
    user_id = uuid.UUID(int=7)
    pq.write_table(pa.table({"user": pa.array([user_id.bytes], pa.uuid()), "kind": ["a"]}), tmp_path / "u.parquet")
    assert read_source_events(tmp_path / "u.parquet")[0]["user"] == str(user_id)


def test_to_category_normalizes_unicode(write_file):
    path = write_file("user,cafe\u0301\n1,cafe\u0301 noir\n1,café\u00a0noir\n1,Café noir\n1,\n")
    events = read_source_events(path, {"café": "category"})
    assert get_field_values(events, "café") == ["café noir", "café noir", "Café noir", None]
    assert len(read_source_events(path, {"café": "category"}, where={"café": ["café noir"]})) == 2


def test_to_category_strips_decimal_padding():
    decimals = pa.array([Decimal(5411), Decimal(0), Decimal("1.5")], pa.decimal128(38, 10))
    assert read_array_values(decimals, "category") == ["5411", "0", "1.5"]
    assert read_array_values(["1.0000000000", "1.000"], "category") == ["1", "1.000"]


def test_normalize_array_formats_pandas_intervals(tmp_path):
    frame = pd.DataFrame({"user": 1, "kind": pd.cut([5, 15, 99], [0, 10, 20])})
    pq.write_table(to_arrow_table("binned", frame), tmp_path / "c.parquet")
    assert get_field_values(read_source_events(tmp_path / "c.parquet"), "kind") == ["(0, 10]", "(10, 20]", None]
