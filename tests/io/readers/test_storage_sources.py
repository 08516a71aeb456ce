"""Sources in an S3-compatible server on the loopback interface."""

import sqlite3
import zipfile
from contextlib import closing

import deltalake
import pyarrow as pa
import pytest

from autorisk import InputError
from autorisk.utils.object_storage import upload_path
from tests.fixtures.builders import read_source_events
from tests.io.helpers import FIELDS, STATEMENT_CSV


def test_storage_url_reads_like_local_path(s3_bucket, write_file, tmp_path):
    root = tmp_path / "data"
    write_file(STATEMENT_CSV, "data/events/month=1/a.csv")
    write_file(STATEMENT_CSV.replace("u1", "u3"), "data/events/month=2/b.csv")
    write_file("not a table", "data/events/_SUCCESS")
    write_file("user,kind,amount\nu1,pos,many\n", "data/invalid.csv")
    with zipfile.ZipFile(root / "events.zip", "w") as archive:
        archive.writestr("a.csv", STATEMENT_CSV)
    with closing(sqlite3.connect(root / "events.db", isolation_level=None)) as connection:
        connection.execute("CREATE TABLE tx AS SELECT 1 AS user, 'pos' AS kind, 2.5 AS amount")
    deltalake.write_deltalake(root / "lake", pa.table({"user": [1, 2], "kind": ["a", "b"], "amount": [1, 2]}))
    deltalake.DeltaTable(root / "lake").delete("amount = 1")
    upload_path(root, f"{s3_bucket}/data")

    for name, fields, event_count in [
        ("events", {"month": "category"}, 6),
        ("events/*/b.csv", {"month": "category"}, 3),
        ("events/**/*.csv", FIELDS, 6),
        ("events/month=1/a.csv", FIELDS, 3),
        ("events.zip", FIELDS, 3),
        ("events.db", FIELDS, 1),
        ("lake/", FIELDS, 1),
        ("la*", FIELDS, 1),
    ]:
        events = read_source_events(f"{s3_bucket}/data/{name}", fields)
        assert len(events) == event_count
        assert events == read_source_events(root / name, fields)
    for name, message in [
        ("lake/*.parquet", "is a Delta table"),
        ("absent*", "no such object"),
        ("invalid.csv", f"^{s3_bucket}/data/invalid.csv: .*'many'"),
    ]:
        with pytest.raises(InputError, match=message):
            read_source_events(f"{s3_bucket}/data/{name}", FIELDS)
