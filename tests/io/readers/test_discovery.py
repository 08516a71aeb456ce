import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from autorisk import InputError
from tests.fixtures.builders import read_source_events
from tests.fixtures.processes import run_cli
from tests.io.helpers import AMOUNT_FIELDS, FIELDS, STATEMENT_CSV, STATEMENT_ROWS, read_rows


def test_read_hive_partitioned_directory(tmp_path):
    tables = {
        "kind=a/0.parquet": pa.table({"user": [1], "amount": [2]}),
        "kind=a/1.parquet": pa.table({"user": [1], "amount": [2]})[:0],
        "kind=b/0.parquet": pa.table({"amount": [2.6], "user": ["1"]}),
    }
    for name, table in tables.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pq.write_table(table, tmp_path / name)
    (tmp_path / "_SUCCESS").touch()
    events = read_source_events(tmp_path, FIELDS)
    assert [list(event["fields"].values()) for event in events] == [["a", 2], ["b", 2.6]]


def test_read_user_from_filename(write_file, tmp_path):
    for user in ("007", "b"):  # Identical files of different users are not duplicates.
        write_file("time,amount\n2024-03-04,1\n", f"all/march_{user}.csv")
    directory = tmp_path / "all"
    assert [row[0] for row in read_rows(directory, AMOUNT_FIELDS, user="filename")] == ["march_007", "march_b"]
    assert [row[0] for row in read_rows(directory, AMOUNT_FIELDS, file_pattern="*_{user}.csv")] == ["007", "b"]
    with pytest.raises(InputError, match="does not match `file_pattern`"):
        read_rows(directory, AMOUNT_FIELDS, file_pattern="april_{user}.csv")


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b'<?xml version="1.0"?>\n<a/>', "XML"),
        (b"<html><table>", "HTML"),
        (b"Obj\x01\x04", "Avro"),
        (bytes(99), "binary"),
    ],
)
def test_detect_format_rejects_unsupported_format(write_file, content, name):
    with pytest.raises(InputError, match=f"{name}.* not supported"):
        read_rows(write_file(content, "e.xls"))


@pytest.mark.parametrize(("marker", "name"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/a", "Hudi")])
def test_list_partitions_rejects_lakehouse_files(write_file, tmp_path, marker, name):
    write_file("{}", f"lake/{marker}")
    write_file(STATEMENT_CSV, "lake/data/0.csv")
    for pattern in ("lake", "lake/data", "*/*/*.csv"):
        with pytest.raises(InputError, match=name):
            read_rows(tmp_path / pattern)


def test_list_partitions_deduplicates_symlinks(write_file, tmp_path):
    write_file("user,time,amount\nu1,2024-03-04,1.5\n", "all/kind=pos/0.csv")
    write_file("user,time,amount\nu2,2024-03-05,-20\n", "elsewhere/0.csv")
    for link, target in {"kind=atm": "elsewhere", "latest": "all/kind=pos", "kind=pos/loop": "all"}.items():
        (tmp_path / "all" / link).symlink_to(tmp_path / target)
    assert read_rows(tmp_path / "all") == STATEMENT_ROWS[:2]


def test_check_reports_missing_file_without_torch(write_file):
    config_path = write_file("sources: {s: {path: gone.csv, user: user, fields: {kind: category}}}", "c.yaml")
    result = run_cli("check", config_path, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert "gone.csv: no such file" in result.stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pydantic" in imported_modules
    assert "torch" not in imported_modules
