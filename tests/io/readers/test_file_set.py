import json
from datetime import datetime, time

import pandas as pd
import pyarrow as pa
import pytest

import autorisk
from autorisk import InputError
from autorisk.config import FileConfig
from autorisk.io.readers.file_set import FileSetReader
from tests.fixtures.builders import make_source_config, read_source_events
from tests.io.helpers import (
    AMOUNT_FIELDS,
    STATEMENT_CSV,
    STATEMENT_RECORDS,
    STATEMENT_ROWS,
    get_field_values,
    read_rows,
)


def test_read_rejects_duplicate_files(write_file, tmp_path):
    directory = tmp_path / "all"
    write_file(STATEMENT_CSV, "all/tx.csv")
    copy_path = write_file("user,time,kind,amount\nu3,2024-03-07,pos,1\n", "all/tx (1).csv")
    assert len(read_rows(directory)) == 4
    copy_path.write_text(copy_path.read_text() + "u2,2024-03-06,pos,3\n")
    with pytest.raises(InputError, match="repeats 1 of the rows"):
        read_rows(directory)
    assert len(read_rows(directory, unique=["time", "amount"])) == 4
    copy_path.unlink()
    write_file(STATEMENT_CSV, "all/backup/other.csv")
    with pytest.raises(InputError, match="repeats 3 of the rows"):
        read_rows(directory)


@pytest.mark.parametrize(
    "values",
    [
        ("25/03/2024", "07:28:27"),
        (20240325, 72827),
        (datetime(2024, 3, 25), time(7, 28, 27)),
        ("2024-03-25 00:00:00", "7:28:27 AM"),
        ("03/25/2024", "00:28:27", "PDT"),
    ],
)
def test_read_combines_datetime_columns(values):
    names = ["date", "clock", "zone"][: len(values)]
    table = pa.Table.from_pylist([{"user": 1, "amount": 1, **dict(zip(names, values, strict=True))}])
    assert read_rows(table, AMOUNT_FIELDS, time=names)[0][1] == "2024-03-25T07:28:27Z"


def test_read_nested_keys_across_formats(write_file, tmp_path):
    records = [
        {**record, "amount": None, "sum": {"net": {"Amount": record["amount"]}, "unit": "NOK"}}
        for record in STATEMENT_RECORDS
    ]
    fields = {"kind": "category", "amount": {"kind": "amount", "column": "sum.net.amount"}}
    lines_path = write_file("\n".join(map(json.dumps, records)), "e.jsonl")
    array_path = write_file(json.dumps(records, indent=1), "e.json")
    for table in (lines_path, array_path, pa.Table.from_pylist(records)):
        assert read_rows(table, fields) == STATEMENT_ROWS
        with pytest.raises(InputError, match=r"did you mean 'sum\.unit'"):
            read_rows(table, {"sum.units": "category"})
    reader = FileSetReader(FileConfig.parse({"path": lines_path}), "s", [], tmp_path)
    assert "sum.net.Amount" in reader.list_leaf_columns(reader.columns)


def test_read_map_key():
    table = pa.table({"user": [1, 1], "fees": pa.array([[("late", 2)], []], pa.map_(pa.string(), pa.int64()))})
    assert get_field_values(read_source_events(table, {"fees.late": "amount"}), "fees.late") == [2, None]


def test_train_rejects_unknown_feature_column(tmp_path):
    table = pd.DataFrame({"user": [1], "kind": ["a"], "income": [5]})
    config = {**make_source_config(table), "samples": {"path": table, "user": "user", "features": ["incme"]}}
    with pytest.raises(InputError, match="did you mean 'income'"):
        autorisk.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()
