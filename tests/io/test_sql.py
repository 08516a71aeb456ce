import pyarrow as pa

from autorisk.io.sql import connect_duckdb


def test_connect_duckdb_caps_thread_count(monkeypatch):
    monkeypatch.setattr(pa, "cpu_count", lambda: 96)
    with connect_duckdb() as connection:
        assert connection.sql("SELECT current_setting('threads')").fetchall() == [(4,)]
