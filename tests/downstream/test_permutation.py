import numpy as np
import pandas as pd
import pytest

import autorisk
from autorisk.data.dataset import DataSelection
from autorisk.downstream.permutation import iter_field_replacements
from tests.fixtures.builders import TINY_OVERRIDES

pytestmark = pytest.mark.integration

DAY = pd.Timedelta(days=1)


def test_field_replacement_matches_edited_table(tmp_path):
    rng = np.random.default_rng(0)
    event_counts = [3, 7, *[10] * 30]
    users = np.arange(len(event_counts))
    event_users = users.repeat(event_counts)
    row_count = len(event_users)
    samples = pd.DataFrame({"user": users, "as_of": pd.Timestamp("2024-06-01") + 3 * users * DAY})
    times = samples.as_of.to_numpy()[event_users] - rng.uniform(2, 90, row_count) * DAY
    events = pd.DataFrame({"user": event_users, "at": times})
    events["at"] = events["at"].dt.floor("s")
    events["amount"] = rng.lognormal(3, 1, row_count)
    events["note"] = rng.choice(["paid rent", "late fee due", None], row_count)
    events["due"] = events["at"] + rng.integers(30, size=row_count) * DAY
    events = events.sort_values(["user", "at"])
    fields = {"amount": "amount", "note": "text", "due": "time"}
    config = {
        "sources": {"s": {"path": events, "user": "user", "time": "at", "fields": fields}},
        "samples": {"path": samples, "user": "user", "as_of": "as_of"},
    }
    run = autorisk.train(config, tmp_path / "run", TINY_OVERRIDES)

    sample_events = events[events.user == 1]
    background_events = events[events.user == 0]
    aligned_background = background_events.iloc[[2, 0, 1, 2, 0, 1, 2]]
    aligned_sample = sample_events.iloc[-3:]
    shifted_times = background_events["at"].to_numpy() + 3 * DAY
    background_due_offsets = (aligned_background.due - aligned_background["at"]).to_numpy()
    edited_tables = {
        None: aligned_sample.assign(at=shifted_times, due=shifted_times + (aligned_sample.due - aligned_sample["at"])),
        "amount": sample_events.assign(amount=aligned_background.amount.to_numpy()),
        "note": sample_events.assign(note=aligned_background.note.to_numpy()),
        "due": sample_events.assign(due=sample_events["at"] + background_due_offsets),
    }
    with run.open_dataset(DataSelection()) as dataset:
        sample = dataset.select(np.array([1]))
        background = dataset.select(np.array([0]))
        embeddings = {
            field_name: run.embedder.embed(modified).vectors[0]
            for _, field_name, modified in iter_field_replacements(sample, background)
        }
        original_embedding = run.embedder.embed(sample).vectors[0]
    assert list(embeddings) == list(edited_tables)
    for field_name, table in edited_tables.items():
        expected = run.embed(sources={"s": table}, samples=samples[1:2], allow_drift=True)["vector"][0].as_py()
        np.testing.assert_allclose(embeddings[field_name], expected, atol=1e-4)
        assert not np.allclose(embeddings[field_name], original_embedding, atol=1e-4)
