"""A schema in model format 1 reads new data by the same rules as the current format."""

from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from autorisk.config import load_config
from autorisk.data.build import build_inference_store
from autorisk.data.schema_io import load_schema
from tests.fixtures.stores import list_visible_values

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/stored_runs/format_1"


def build_store(events_path, store_directory):
    config = load_config(FIXTURE_DIRECTORY / "config.yaml", [f"sources.events.path={events_path}"])
    return build_inference_store(config, load_schema(FIXTURE_DIRECTORY / "run/model"), store_directory)


def test_format_1_schema_applies_current_text_rules(write_file, tmp_path):
    lines = ["2024-03-04 09:00,b,3.50 CRD,", "2024-03-04 10:00,c,4.50 DBT,", "2024-03-05 00:00,a,2.50 DBT,"]
    path = write_file("user,time,kind,amount,note\n" + "".join(f"u,{line}\n" for line in lines))
    store = build_store(path, tmp_path / "store")
    assert store.sources[0].values["amount"].to_pylist() == [3.5, -4.5, -2.5]
    # Midnight may be a padded date, so that event is not visible until its day has ended.
    assert list_visible_values(store, "u", "2024-03-05 12:00") == ["b", "c"]


def test_format_1_schema_strips_decimal_padding(tmp_path):
    columns = {"user": ["u"], "time": pa.array([10**15], pa.timestamp("us")), "amount": [1], "note": ["a"]}
    table = pa.table(columns | {"kind": pa.array([Decimal(7)], pa.decimal128(38, 10))})
    pq.write_table(table, tmp_path / "e.parquet")
    assert list_visible_values(build_store(tmp_path / "e.parquet", tmp_path / "store"), "u") == ["7"]
