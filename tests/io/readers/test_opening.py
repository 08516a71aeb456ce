import bz2
import gzip
import json
import lzma
import zipfile

import pandas as pd
import pyarrow as pa
import pytest

from autorisk import InputError
from tests.fixtures.builders import read_source_events
from tests.io.helpers import (
    CLEAN_CSV,
    CLEAN_EVENTS,
    FIELDS,
    STATEMENT_CSV,
    STATEMENT_RECORDS,
    STATEMENT_ROWS,
    read_rows,
)


def test_read_events_equal_across_formats(write_file, tmp_path):
    records = [{"user": event["user"], "time": event["time"], **event["fields"]} for event in CLEAN_EVENTS]
    frame = pd.DataFrame(records).astype({"kind": "category", "time": "datetime64[ns, UTC]"})
    frame.to_parquet(tmp_path / "e.parquet")
    gzip_path = write_file(gzip.compress(CLEAN_CSV.encode()), "d[1].csv.gz")
    json_path = write_file("\n".join(map(json.dumps, records)), "e.jsonl")
    for table in (gzip_path, json_path, tmp_path / "e.parquet", frame, pa.table(frame)):
        assert read_source_events(table, FIELDS, time="time") == CLEAN_EVENTS


def test_read_compressed_file(write_file):
    compressed_csv = bz2.compress(STATEMENT_CSV.encode())
    assert read_rows(write_file(compressed_csv, "e.csv.bz2")) == STATEMENT_ROWS
    assert read_rows(write_file(lzma.compress(json.dumps(STATEMENT_RECORDS).encode()), "e.json.xz")) == STATEMENT_ROWS
    with pytest.raises(InputError, match="truncated or corrupt compressed file"):
        read_rows(write_file(compressed_csv[:-9], "e.csv.bz2"))


def test_read_zip_selects_entries(tmp_path):
    path = tmp_path / "e.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("tx/e.csv", STATEMENT_CSV)
        archive.writestr("__MACOSX/._e.csv", "x")
    assert read_rows(path) == STATEMENT_ROWS
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("README.txt", "Hello")
    assert read_rows(path, table="*.csv") == STATEMENT_ROWS
    with pytest.raises(InputError, match="name one as `table`"):
        read_rows(path)


def test_read_zip_rejects_encrypted_entry(tmp_path):
    with zipfile.ZipFile(tmp_path / "e.zip", "w") as archive:
        archive.writestr("e.csv", STATEMENT_CSV)
        archive.getinfo("e.csv").flag_bits |= 0x1
    with pytest.raises(InputError, match="has a password"):
        read_rows(tmp_path / "e.zip")
