import numpy as np
import pandas as pd
import pytest
import torch

import autorisk
from autorisk import InputError
from autorisk.data.dataset import DataSelection
from tests.fixtures.builders import ALL_FIELDS, TINY_OVERRIDES, make_random_events, make_source_config

pytestmark = pytest.mark.integration

OLD_EVENTS = make_random_events().assign(note=lambda events: events.note.mask(events.kind == "a", "paid"))
# A new value becomes the most frequent, so that every token id changes.
NEW_EVENTS = make_random_events(seed=1).assign(
    time=lambda events: events.time + pd.Timedelta("210D"), kind="new", note="cash"
)
ALL_EVENTS = pd.concat([OLD_EVENTS, NEW_EVENTS])


def make_config(events, **sections):
    return make_source_config(events, ALL_FIELDS, time="time") | sections


def make_column_split(as_of):
    """Return the config sections that hold out every second user at `as_of`."""
    table = pd.DataFrame({"user": OLD_EVENTS.user.unique(), "as_of": as_of}).assign(test=lambda rows: rows.index % 2)
    return {"split": {"column": "test"}, "samples": {"path": table, "user": "user", "as_of": "as_of"}}


@torch.no_grad()
def encode_old_events(run):
    with run.open_dataset(DataSelection(sources={"s": OLD_EVENTS})) as dataset:
        return run.model.network(run.model.collate(dataset.store, next(dataset.iter_sequences(256)))).vectors


@pytest.fixture(scope="module")
def previous_run(tmp_path_factory):
    run_path = tmp_path_factory.mktemp("previous") / "run"
    return autorisk.train(make_config(OLD_EVENTS), run_path, [*TINY_OVERRIDES, "train.max_steps=10"])


def test_warm_start_preserves_embeddings_and_extends_vocabulary(previous_run, tmp_path):
    config = make_config(pd.concat([OLD_EVENTS, NEW_EVENTS.assign(amount=np.nan)]))
    run = autorisk.train(config, tmp_path / "run", [*TINY_OVERRIDES, "train.max_steps=0"], start_from=previous_run.path)
    field = run.schema[0].fields[0].plugin
    assert field.name_of(2) == "new"
    assert field.tokens == previous_run.schema[0].fields[0].plugin.tokens + 1
    torch.testing.assert_close(encode_old_events(run), encode_old_events(previous_run), atol=1e-4, rtol=0)
    torch.testing.assert_close(run.task_weights("forecast"), previous_run.task_weights("forecast"))
    assert run.summary["started_from"]["fingerprint"] == previous_run.fingerprint


def test_warm_start_rejects_leakage_and_other_architecture(previous_run, tmp_path):
    for sections, overrides, message in [
        ({"split": {"oot_from": "2024-06-01"}}, [], r"seen events up to 2024-07.*past `split.oot_from`"),
        (make_column_split("2024-06-01"), [], "seen events of user 'u1'"),
        ({}, ["model.hidden=16"], "model.hidden: is 16, and 32"),
        ({}, ["sources.s.fields.note=null"], "other sources or fields"),
    ]:
        config = make_config(ALL_EVENTS, **sections)
        with pytest.raises(InputError, match=message):
            autorisk.train(config, tmp_path / "run", [*TINY_OVERRIDES, *overrides], start_from=previous_run)

    # The rejected attempts leave the run directory usable.
    config = make_config(ALL_EVENTS, **make_column_split("2024-12-01"))
    assert autorisk.train(config, tmp_path / "run", TINY_OVERRIDES, start_from=previous_run).summary["steps"] == 3
