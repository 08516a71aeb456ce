"""Reading of databases and Delta tables, including a PostgreSQL server on the loopback interface."""

import sqlite3
from contextlib import closing

import adbc_driver_postgresql.dbapi as adbc
import deltalake
import duckdb
import pyarrow as pa
import pytest

import autorisk
from autorisk import InputError
from autorisk.config import FileConfig, load_config
from autorisk.data.build import prepare_training_store
from autorisk.io.readers.databases import fetch_table
from autorisk.io.readers.opening import list_tables
from autorisk.io.readers.table import TableReader
from tests.fixtures.builders import TINY_OVERRIDES, make_source_config, read_source_events
from tests.fixtures.postgres import run_postgres_server
from tests.io.helpers import FIELDS, get_field_values

PASSWORD = "p@ss/w0rd"
POSTGRES_PARAMETER = pytest.param("postgresql", marks=pytest.mark.integration)
SETUP_STATEMENTS = [
    'CREATE TABLE tx ("user" NUMERIC(38, 10), "time" TIMESTAMP, kind TEXT, amount NUMERIC(12, 3))',
    "INSERT INTO tx VALUES (1, '2024-03-04 09:05:00', 'pos', 1.234), (2, '2024-03-05 10:00:00', NULL, -20)",
    'CREATE TABLE "a""b" ("user" INTEGER)',
]
EXPECTED_EVENTS = [
    {"source": "s", "user": "1", "time": "2024-03-04T09:05:00Z", "fields": {"kind": "pos", "amount": 1.234}},
    {"source": "s", "user": "2", "time": "2024-03-05T10:00:00Z", "fields": {"kind": None, "amount": -20}},
]


@pytest.fixture(scope="module")
def postgres_port():
    with run_postgres_server(PASSWORD) as port:
        yield port


@pytest.fixture(params=[POSTGRES_PARAMETER, "sqlite", "duckdb"])
def database(request, tmp_path, monkeypatch):
    """A database's `path`, and a function that runs statements in it."""
    path = str(tmp_path / "bank.db")
    if request.param == "postgresql":
        monkeypatch.setenv("DB_PASSWORD", PASSWORD)
        port = request.getfixturevalue("postgres_port")
        path = f"postgresql://lender:${{DB_PASSWORD}}@127.0.0.1:{port}/postgres"
    connect = {
        "postgresql": lambda: adbc.connect(path.replace("${DB_PASSWORD}", "p%40ss%2Fw0rd"), autocommit=True),
        "sqlite": lambda: sqlite3.connect(path, isolation_level=None),
        "duckdb": lambda: duckdb.connect(path),
    }[request.param]

    def execute(*statements):
        with closing(connect()) as connection, closing(connection.cursor()) as cursor:
            for statement in statements:
                cursor.execute(statement)

    execute("DROP TABLE IF EXISTS tx", 'DROP TABLE IF EXISTS "a""b"', *SETUP_STATEMENTS)
    return path, execute


only_postgres = pytest.mark.parametrize("database", [POSTGRES_PARAMETER], indirect=True)


def test_read_database_by_table_or_query(database):
    path, _ = database
    assert read_source_events(path, FIELDS, time="time", table="TX") == EXPECTED_EVENTS
    assert (
        read_source_events(path, FIELDS, time="time", query="SELECT * FROM tx WHERE amount < 0;") == EXPECTED_EVENTS[1:]
    )
    assert sorted(list_tables(path)) == ['a"b', "tx"]
    for source_keys, message in [
        ({}, "name one of its tables"),
        ({"table": 'a"b'}, "has no column 'kind'"),
        ({"table": "tx; DROP TABLE tx"}, "DROP TABLE"),
        ({"query": "SELECT nothing_such FROM tx"}, "nothing_such"),
        ({"query": "DELETE FROM tx RETURNING *"}, "read.?only"),
    ]:
        with pytest.raises(InputError, match=message):
            read_source_events(path, FIELDS, **source_keys)
    assert len(read_source_events(path, FIELDS, table="tx")) == 2


def test_training_store_reused_until_table_changes(database, tmp_path):
    path, execute = database

    def prepare_amounts_and_mtime():
        store = prepare_training_store(
            load_config(make_source_config(path, FIELDS, table="tx")), tmp_path / "run" / "store"
        )
        return store.sources[0].values["amount"].to_pylist(), (store.directory / "store.json").stat().st_mtime_ns

    (tmp_path / "run").mkdir()
    assert prepare_amounts_and_mtime() == prepare_amounts_and_mtime()
    execute("UPDATE tx SET amount = 7 WHERE amount < 0")
    assert prepare_amounts_and_mtime()[0] == [1.234, 7]


def test_fetch_table_cached_per_config(database, tmp_path):
    path, execute = database
    source = load_config(make_source_config(path, FIELDS, table="tx")).sources["s"]
    TableReader(source, "s", ["kind"], tmp_path)
    execute("DELETE FROM tx")
    reader = TableReader(source.model_copy(), "s", [], tmp_path)
    assert [batch.row_count for batch in reader.read(["amount"])] == [2]


@only_postgres
def test_read_postgres_specific_types(database):
    path, execute = database
    execute("CREATE TYPE channel AS ENUM ('pos')")
    query = """SELECT '00000000-0000-0000-0000-000000000007'::uuid AS "user", '{"net": 2.5}'::jsonb AS sum,
        '2024-03-04 17:05+08'::timestamptz AS time, 'pos'::channel AS kind, 12345678901234567891::numeric AS code,
        12.34::money AS fee, '127.0.0.1'::inet AS address"""
    [event] = read_source_events(
        path, {"sum.net": "amount", "kind": "category", "code": "category"}, time="time", query=query
    )
    assert (event["user"][-4:], event["time"]) == ("0007", "2024-03-04T09:05:00Z")
    assert event["fields"] == {"sum.net": 2.5, "kind": "pos", "code": "12345678901234567891"}
    for column, postgres_type in [("address", "inet"), ("fee", "money")]:
        with pytest.raises(InputError, match=f"has the type {postgres_type}"):
            read_source_events(path, {column: "amount"}, query=query)


@only_postgres
def test_password_absent_from_run_and_errors(database, tmp_path, monkeypatch):
    path, execute = database
    config = make_source_config(path, FIELDS, time="time", table="tx")
    config["samples"] = {"path": path, "query": 'SELECT DISTINCT "user" FROM tx ORDER BY 1', "user": "user"}
    run = autorisk.train(config, tmp_path / "run", TINY_OVERRIDES)
    assert not [file for file in run.path.rglob("*") if file.is_file() and b"w0rd" in file.read_bytes()]
    assert not [file for file in run.model_directory.rglob("*.*") if b"SELECT" in file.read_bytes()]
    execute("INSERT INTO tx VALUES (2, '2024-03-06 10:00:00', 'pos', 5)")
    assert run.embed()["events"].to_pylist() == [1, 2]

    monkeypatch.setenv("DB_PASSWORD", "wrong-w0rd")
    for url, message in [
        (path, "password authentication failed"),
        (path + "?${DB_PASSWORD}", "DB_PASSWORD.*DB_PASSWORD.*DB_PASSWORD"),
        (path.replace("${DB_PASSWORD}", "w0rd"), "holds a password"),
        (path.replace("DB_PASSWORD", "UNSET_NAME"), "needs the environment variable UNSET_NAME"),
    ]:
        with pytest.raises(InputError, match=message) as error_info:
            read_source_events(url, FIELDS, table="tx")
        assert "w0rd" not in str(error_info.value)


def test_read_sqlite_mixed_type_columns(tmp_path):
    with closing(sqlite3.connect(tmp_path / "e.sqlite", isolation_level=None)) as connection:
        connection.execute("CREATE TABLE tx (user, amount)")
        connection.executemany("INSERT INTO tx VALUES (?, ?)", [(2**60 + 1, 2), ("007", 2.125), (7.0, "1,000.5")])
    events = read_source_events(tmp_path / "e.sqlite", {"amount": "amount"})
    rows = [(event["user"], event["fields"]["amount"]) for event in events]
    assert rows == [("007", 2.125), (str(2**60 + 1), 2), ("7", 1000.5)]


def test_read_delta_table_in_write_order(tmp_path):
    for first in (0, 2, 4):
        deltalake.write_deltalake(tmp_path, pa.table({"user": [1, 1], "amount": [first, first + 1]}), mode="append")
    assert get_field_values(read_source_events(tmp_path, {"amount": "amount"}), "amount") == [0, 1, 2, 3, 4, 5]


def test_read_delta_table_with_deletion_vectors(tmp_path):
    table = pa.table({"user": [1, 2], "kind": ["a", "b"]})
    deltalake.write_deltalake(tmp_path, table, configuration={"delta.enableDeletionVectors": "true"})
    assert "deletionVectors" in deltalake.DeltaTable(tmp_path).protocol().reader_features
    assert get_field_values(read_source_events(tmp_path), "kind") == ["a", "b"]


def test_read_delta_table_excludes_deleted_rows(tmp_path):
    table = pa.table({"user": [1, 2, 3], "kind": ["a", "a", "b"], "amount": [1.5, 2.5, 3.5]})
    deltalake.write_deltalake(tmp_path / "lake", table, partition_by=["kind"])
    deltalake.DeltaTable(tmp_path / "lake").delete("amount = 2.5")
    for path in (tmp_path / "lake", tmp_path):
        events = read_source_events(path, FIELDS)
        assert [list(event["fields"].values()) for event in events] == [["a", 1.5], ["b", 3.5]]
    with pytest.raises(InputError, match="is a Delta table; give this directory"):
        read_source_events(tmp_path / "lake/*/*.parquet", FIELDS)


def test_query_with_trailing_comment(database):
    path, _ = database
    query = "SELECT *, '; --' AS a, 1 AS b, 2 AS b FROM tx WHERE amount < 0; -- don't count credits\n"
    assert read_source_events(path, FIELDS, time="time", query=query) == EXPECTED_EVENTS[1:]


@only_postgres
def test_postgres_settings_last_for_one_transaction(database):
    path, _ = database
    names = ["transaction_read_only", "default_transaction_read_only"]
    query = 'SELECT 1 AS "user", ' + ", ".join(f"current_setting('{name}') AS {name}" for name in names)
    [event] = read_source_events(path, dict.fromkeys(names, "category"), query=query)
    assert list(event["fields"].values()) == ["on", "off"]


@only_postgres
def test_init_lists_partitioned_table_once_and_omits_unreadable_column(database):
    path, execute = database
    execute(
        'CREATE TABLE fees ("user" int, time date, fee money, amount float) PARTITION BY RANGE (time)',
        "CREATE TABLE fees_all PARTITION OF fees DEFAULT",
        "INSERT INTO fees VALUES (1, '2024-03-04', 1, 2.5), (1, '2024-03-05', 1, 3.5)",
        "CREATE MATERIALIZED VIEW recent AS SELECT 'infinity'::timestamp AS time, 1 AS \"user\"",
    )
    try:
        assert sorted(list_tables(path)) == ['a"b', "fees", "recent", "tx"]
        assert "# fee is left out: it cannot be read" in autorisk.init(path)
        with pytest.raises(InputError, match="infinite time"):
            read_source_events(path, {"time": "time"}, table="recent")
    finally:
        execute("DROP TABLE fees", "DROP MATERIALIZED VIEW recent")


@pytest.mark.parametrize("scheme", ["wasbs", "oss", "sqlite"])
def test_unsupported_scheme_is_not_taken_for_driver(scheme):
    with pytest.raises(InputError, match=f"{scheme}:// is not supported"):
        read_source_events(f"{scheme}://bucket/events.csv")


def test_rewritten_delta_table_needs_time_if_ordered(tmp_path):
    for amounts in ([1, 2], [3, 4]):
        deltalake.write_deltalake(tmp_path, pa.table({"user": [1, 1], "amount": amounts}), mode="append")
    deltalake.DeltaTable(tmp_path).delete("amount = 1")
    with pytest.raises(InputError, match="DELETE has reordered"):
        read_source_events(tmp_path, {"amount": "amount"})
    assert get_field_values(read_source_events(tmp_path, {"amount": "amount"}, ordered=False), "amount") == [2, 3, 4]


def test_digest_of_delta_table_with_column_mapping_is_stable(tmp_path):
    table = pa.table({"user": [1], "kind": ["a"], "sum": [{"net": 1}]})
    deltalake.write_deltalake(tmp_path, table, configuration={"delta.columnMapping.mode": "name"})
    assert len({fetch_table(str(tmp_path), FileConfig(path=str(tmp_path))).digest for _ in range(8)}) == 1
