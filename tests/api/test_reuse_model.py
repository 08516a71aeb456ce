import shutil

import numpy as np
import pandas as pd
import pytest

import autorisk
from autorisk import InputError
from autorisk.utils.directory_contents import read_directory_contents
from tests.fixtures.builders import ALL_FIELDS, TINY_OVERRIDES, make_random_events, make_source_config, stack_vectors

pytestmark = pytest.mark.integration

EVENTS = make_random_events(100, 20)
SAMPLES = pd.DataFrame(
    {
        "customer": [f"u{index}" for index in range(100)],
        "applied": ["2024-05-01"] * 70 + ["2024-07-01"] * 30,
        "late": np.arange(100) % 2,
        "test": [0] * 70 + [1] * 30,
    }
)


def make_product_config(events=EVENTS, samples=SAMPLES, split=None):
    config = make_source_config(events, ALL_FIELDS, time="time")
    config["samples"] = {"path": samples, "user": "customer", "as_of": "applied", "targets": ["late"]}
    return config | {"split": split or {"oot_from": "2024-06-15"}}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A run without samples, which saw the events before 2024-06-01."""
    config = make_source_config(EVENTS, ALL_FIELDS, time="time") | {"split": {"oot_from": "2024-06-01"}}
    return autorisk.train(config, tmp_path_factory.mktemp("base") / "run", TINY_OVERRIDES)


@pytest.mark.parametrize("has_same_events", [True, False])
def test_pretrained_run_has_same_model(base, tmp_path, has_same_events):
    base_contents = read_directory_contents(base.path)
    events = EVENTS if has_same_events else pd.concat([EVENTS, EVENTS[:50].assign(user="new", kind="z")])
    run = autorisk.train(make_product_config(events), tmp_path / "run", pretrained=base.path)
    assert run.fingerprint == base.fingerprint
    expected = base.embed(make_product_config(events))
    np.testing.assert_array_equal(stack_vectors(run.embed()), stack_vectors(expected))
    assert (run.path / "store/0/events.arrow").samefile(base.path / "store/0/events.arrow") == has_same_events

    scores = run.score(method="aggregates")
    model = autorisk.load(shutil.copytree(run.model_directory, tmp_path / "model"))
    assert model.score(samples=SAMPLES, sources={"s": events}, method="aggregates")["points"] == scores["points"]
    assert read_directory_contents(base.path) == base_contents


def test_pretrained_run_evaluates_column_split(base, tmp_path):
    run = autorisk.train(make_product_config(split={"column": "test"}), tmp_path / "run", pretrained=base)
    assert "late" in autorisk.evaluate(run, report=False).verdict


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({"split": {"oot_from": "2024-05-15"}}, [], "past `split.oot_from`; move the split later"),
        ({"samples": SAMPLES.assign(applied="2024-05-01"), "split": {"column": "test"}}, [], "events of user 'u70'"),
        ({}, ["model.hidden=16"], "model.hidden: is 16"),
        ({}, ["sources.s.fields.note=null"], "the model needs 'note'"),
        ({}, ["sources.s.fields.other=amount"], "has no such field"),
    ],
)
def test_pretrained_rejects_leakage_and_other_inputs(base, tmp_path, changes, overrides, message):
    with pytest.raises(InputError, match=message):
        autorisk.train(make_product_config(**changes), tmp_path / "run", overrides, pretrained=base)
    assert not (tmp_path / "run").exists()
