"""Input beyond a limit is rejected in bounded time and memory. Within the limits, memory use is bounded."""

import json
import resource
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import autorisk
from autorisk.data import external_sort
from autorisk.data.dataset import DataSelection
from tests.fixtures.builders import (
    ALL_FIELDS,
    TINY_OVERRIDES,
    make_random_events,
    make_source_config,
    read_source_events,
)
from tests.fixtures.processes import run_cli
from tests.io.helpers import get_field_values

EXPONENTIAL_ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]\n" for level in range(1, 12)
)
CHAINED_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{level}: &a{level} [*a{level - 1}]\n" for level in range(1, 3000))
VALID_CONFIG = json.dumps(make_source_config("e.parquet"))
OVERSIZED_LIST = pa.ListArray.from_arrays([0, 10**7 + 1], np.zeros(10**7 + 1, np.int8))

# The config's text, the values of the source's field, and the expected message.
LIMIT_CASES = {
    "exponential aliases": (EXPONENTIAL_ALIASES, ["a"], "50,000 values"),
    "nesting": ("a: " + "[" * 100_000, ["a"], "20 levels"),
    "chained aliases": (CHAINED_ALIASES, ["a"], "20 levels"),
    "recursive alias": ("sources: &a {s: *a}", ["a"], "20 levels"),
    "config size": ("#" * 2**21, ["a"], "over 1 MB"),
    "text length": (VALID_CONFIG, ["a" * (2**20 + 1)], "row 1: column 'kind' has 'aaa"),
    "list length": (VALID_CONFIG, OVERSIZED_LIST, "over 10,000,000 items"),
    "model size": (VALID_CONFIG[:-1] + ', "model": {"hidden": 4096, "blocks": 48}}', ["a"], "limit is one billion"),
}


def set_resource_limits():
    resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


@pytest.mark.integration
@pytest.mark.parametrize("case", LIMIT_CASES)
def test_train_rejects_oversized_input_within_resource_limits(tmp_path, case):
    config_text, values, message = LIMIT_CASES[case]
    pq.write_table(pa.table({"user": ["u"], "kind": values}), tmp_path / "e.parquet")
    (tmp_path / "c.yaml").write_text(config_text)
    result = run_cli("train", "c.yaml", "--out", "run", cwd=tmp_path, preexec_fn=set_resource_limits)
    assert result.returncode == 2, result.stderr
    assert message in result.stderr.splitlines()[-1], result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.integration
def test_embed_truncates_million_event_history(tmp_path):
    frame = pd.concat([make_random_events(1, 1_000_000).assign(user="busy"), make_random_events(20)])
    run = autorisk.train(make_source_config(frame, time="time"), tmp_path / "run", TINY_OVERRIDES)
    embedder = run.embedder  # Loaded before tracing starts.
    with run.open_dataset(DataSelection()) as dataset:
        tracemalloc.start()
        event_counts = embedder.embed(dataset).event_counts
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert event_counts.max() == 256
    assert peak_bytes < 2**21


@pytest.mark.parametrize("source_keys", [{}, {"unique": ["kind", "time"]}, {"ordered": False}, {"snapshot": True}])
@pytest.mark.parametrize("max_range_count", [256, 3])  # With 3, large ranges are split recursively.
def test_external_sort_matches_single_range_sort(monkeypatch, source_keys, max_range_count):
    monkeypatch.setattr(external_sort, "_MAX_RANGES_PER_PASS", max_range_count)
    frame = make_random_events(50).sample(frac=1, random_state=0)
    frame["time"] = frame["time"].dt.floor("30D")
    expected = read_source_events(frame, ALL_FIELDS, time="time", **source_keys)
    monkeypatch.setattr(external_sort, "_RANGE_SIZE_BYTES", 5000)
    chunked_table = pa.Table.from_batches(pa.table(frame).to_batches(170))
    assert read_source_events(chunked_table, ALL_FIELDS, time="time", **source_keys) == expected
    if not source_keys:
        assert get_field_values(expected, "amount") == list(frame.sort_values(["user", "time"]).amount)
