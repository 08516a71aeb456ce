import logging
from types import SimpleNamespace

import pytest

import autorisk
from autorisk.utils import progress
from tests.fixtures.builders import make_random_events, make_source_config


@pytest.fixture(autouse=True)
def capture_info_logs(caplog):
    caplog.set_level(logging.INFO, "autorisk")


def test_log_progress_silent_for_fast_loop(caplog):
    assert list(progress.log_progress(["ab", "c"], "Reading", "letters", 3)) == ["ab", "c"]
    assert not caplog.messages


def test_log_progress_reports_counts_before_completion(caplog, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    list(progress.log_progress(["ab", "c", "d"], "Reading", "letters", 4))
    messages = [message.partition(" in ")[0] for message in caplog.messages]
    assert messages == ["Reading: 2 of 4 letters", "Reading: 3 of 4 letters"]


def test_log_progress_reports_after_many_short_loops(caplog, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr(progress, "_last_global_log_time", 0)
    for description in "ABCDE":
        for _ in progress.log_progress("abcd", description, "letters", 4):
            clock.now += 1
    assert caplog.messages == ["C: 2 of 4 letters in 2 s"]


def test_read_events_logs_progress(caplog, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    list(autorisk.read_events(make_source_config(make_random_events(), time="time")))
    assert any(message.startswith("Reading s: 2,400 events") for message in caplog.messages)
