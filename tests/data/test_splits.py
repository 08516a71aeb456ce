"""Schema fitting and pretraining must see no future or held-out event."""

import numpy as np
import pandas as pd
import pytest

import autorisk
from tests.fixtures.builders import ALL_FIELDS, TINY_OVERRIDES, make_random_events, make_source_config, stack_vectors
from tests.fixtures.stores import build_test_store, list_visible_values


@pytest.mark.integration
@pytest.mark.parametrize("split", [None, {"oot_from": "2024-05-01"}])
def test_train_and_embed_ignore_future_events(tmp_path, split):
    events = make_random_events()
    cutoff = pd.Timestamp("2024-05-01")
    loans = pd.DataFrame({"user": events.user.unique(), "at": cutoff})
    modified_events = events.copy()
    modified_events.loc[events.time >= cutoff, ["kind", "amount", "note"]] = ["future", 1e6, "words from tomorrow"]
    added_events = make_random_events(seed=1).assign(time=cutoff, kind="added")
    if split:
        added_events["user"] = added_events.user.str.replace("u1", "new_user")

    def train_run(name, table):
        config = make_source_config(table, ALL_FIELDS, time="time")
        config |= {"samples": {"path": loans, "user": "user", "as_of": "at"}, "split": split}
        return autorisk.train(config, tmp_path / name, TINY_OVERRIDES)

    original = train_run("original", events)
    modified = train_run("modified", pd.concat([added_events, modified_events]))
    assert original.fingerprint == modified.fingerprint
    assert np.array_equal(stack_vectors(original.embed()), stack_vectors(modified.embed()))
    # At a later cutoff, the modified events are visible.
    original_vectors = stack_vectors(original.embed(as_of="2024-06-01"))
    modified_vectors = stack_vectors(modified.embed(as_of="2024-06-01", allow_drift=True))
    assert not np.allclose(original_vectors, modified_vectors, atol=0.01)


@pytest.mark.parametrize("split", [{"oot_from": "2024-05-01"}, {"column": "late"}])
def test_static_source_excludes_held_out_users_from_training(tmp_path, split):
    config = make_source_config(pd.DataFrame({"user": range(8), "kind": ["old"] * 4 + ["new"] * 4}), static=True)
    loans = pd.DataFrame({"user": range(8), "at": ["2024-04-30"] * 4 + ["2024-05-01"] * 4, "late": [0] * 4 + [1] * 4})
    config |= {"samples": {"path": loans, "user": "user", "as_of": "at"}, "split": split}
    store = build_test_store(config, tmp_path)
    assert store.schema[0].fields[0].state["values"] == ["old"]
    assert store.training_event_counts[:, 0].tolist() == [1] * 4 + [0] * 4
    assert list_visible_values(store, "7", "2024-05-01") == ["new"]


def test_split_column_withholds_only_events_that_would_leak(tmp_path):
    months = pd.date_range("2024-01-01", periods=6, freq="MS")
    user_ids = ["early_test", "late_test", "train", "without_sample"]
    events = pd.DataFrame([{"user": user_id, "kind": "a", "time": month} for user_id in user_ids for month in months])
    rows = [("early_test", 2, 1), ("early_test", 1, 1), ("late_test", 4, 1), ("train", 1, 0), ("train", 5, 0)]
    loans = pd.DataFrame([{"user": user_id, "at": months[index], "test": is_test} for user_id, index, is_test in rows])
    config = make_source_config(events, time="time")
    config |= {"samples": {"path": loans, "user": "user", "as_of": "at"}, "split": {"column": "test"}}
    store = build_test_store(config, tmp_path)
    assert store.training_event_counts[:, 0].tolist() == [1, 4, 4, 4]
