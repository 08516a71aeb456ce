import json
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from autorisk import InputError
from autorisk.config import load_config
from autorisk.io.event_reader import EventReader
from tests.fixtures.builders import make_source_config, read_source_events
from tests.io.helpers import FIELDS, STATEMENT_RECORDS, get_field_values, read_rows


def test_explode_lists_across_formats(write_file):
    records = [{"user": 1, "app": [3, 1], "name": ["é", "b, c"]}, {"user": 2, "app": [], "name": []}]
    fields = {"app": "category", "name": "text"}
    expected = [{"app": "3", "name": "é"}, {"app": "1", "name": "b, c"}]
    for table in (
        pa.Table.from_pylist(records),
        write_file("\n".join(map(json.dumps, records)), "e.jsonl"),
        write_file(pd.DataFrame(records).to_csv(), "python_lists.csv"),
        write_file(pa.Table.from_pylist(records).to_pandas().to_csv(), "numpy_arrays.csv"),
    ):
        assert [event["fields"] for event in read_source_events(table, fields)] == expected
    with pytest.raises(InputError, match="row 3: column 'name' has 0 items and 'app' has 1"):
        read_source_events(pa.Table.from_pylist([*records, {"user": 3, "app": [1], "name": []}]), fields)


def test_explode_record_lists(write_file):
    document = {"user": "u", "booked": [{"time": "2024-03-04"}, {"time": "2024-03-05", "amount": "2.5"}]}
    for table in (write_file(json.dumps(document, indent=1), "e.json"), pa.Table.from_pylist([document])):
        rows = read_rows(table, {"booked.amount": "amount"}, time="booked.time")
        assert rows == [("u", "2024-03-04", None), ("u", "2024-03-05", 2.5)]


def test_explode_joins_text_list_with_scalar_time():
    table = pa.table({"user": [1], "t": ["2024-01-01"], "body": [["pay", "now"]]})
    assert get_field_values(read_source_events(table, {"body": "text"}, time="t"), "body") == ["pay now"]
    assert len(read_source_events(table, {"body": {"kind": "text", "token_list": False}}, time="t")) == 2


def test_explode_joins_category_list_with_scalar_amount():
    category_lists = [["Food", "Coffee"], None, ["Shops"]]
    records = [{**record, "kind": levels} for record, levels in zip(STATEMENT_RECORDS, category_lists, strict=True)]
    table = pa.Table.from_pylist(records)
    assert [row[2:] for row in read_rows(table)] == [("Food > Coffee", 1.5), (None, -20), ("Shops", 3)]
    exploded_rows = read_rows(table, {**FIELDS, "kind": {"kind": "category", "token_list": False}})
    assert [row[2:] for row in exploded_rows] == [("Food", 1.5), ("Coffee", 1.5), (None, -20), ("Shops", 3)]


def test_explode_drops_empty_snapshot_without_time(write_file):
    path = write_file("user,time,apps\n1,2024-01-01,[7]\n2,,[]\n")
    events = read_source_events(path, {"apps": "category"}, time="time", snapshot=True)
    assert [(event["user"], event["fields"]) for event in events] == [("1", {"apps": "7"})]


def test_explode_batches_lists_beyond_int32_offsets():
    offsets = np.arange(2**15 + 9) * 2**16
    table = pa.table({"user": offsets[1:], "kind": pa.LargeListArray.from_arrays(offsets, pa.nulls(offsets[-1]))})
    for table_slice, min_row_count in ((table, 3), (table[-8:], 8)):  # The last offsets exceed 2**31.
        reader = EventReader("s", load_config(make_source_config(table_slice)).sources["s"], ["category"], None)
        batch_sizes = [len(batch) for batch in islice(reader, 3)]
        assert max(batch_sizes) <= 2**18
        assert sum(batch_sizes) >= min_row_count * 2**16
