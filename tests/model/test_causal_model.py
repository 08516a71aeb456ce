"""End-to-end behavior of the causal model on data with a known signal, and on degenerate data."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import autorisk
from autorisk.downstream.labeled_dataset import open_labeled_dataset
from tests.fixtures.builders import TINY_OVERRIDES, make_random_events, make_source_config, stack_vectors

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("attention", ["block", "fixed"])
def test_model_reads_exactly_last_4000_events(tmp_path, attention):
    events = make_random_events(4, 9000).sort_values(["user", "time"], kind="stable", ignore_index=True)
    overrides = [f"model.attention={attention}", "model.hidden=16", "train.max_steps=3", "tasks.quick_thought=0"]
    run = autorisk.train(make_source_config(events, time="time"), tmp_path / "run", overrides)
    assert run.summary["longest_sequence"] == 4000

    def embed_with_changed_events(is_changed):
        changed_events = events.assign(kind=events.kind.mask(is_changed, "a"))
        return stack_vectors(run.embed(sources={"s": changed_events}, allow_drift=True))

    embeddings = stack_vectors(run.embed())
    lags = events.groupby("user").cumcount(ascending=False)
    assert np.isfinite(embeddings).all()
    np.testing.assert_allclose(embed_with_changed_events(lags >= 4000), embeddings, atol=1e-5)
    assert np.abs(embed_with_changed_events(lags.between(3900, 3999)) - embeddings).max(axis=1).min() > 1e-3


def make_order_signal_events(user_count=900, events_per_user=36):
    """Return events and labels. Risky users cycle through a, b, c and the others through a, c, b.

    The risky users among the first half also pay fees at random times.
    """
    rng = np.random.default_rng(0)
    is_risky = rng.integers(2, size=user_count)
    cycles = [list("abc" if label else "acb") * (events_per_user // 3) for label in is_risky]
    categories = np.array([np.roll(cycle, rng.integers(3)) for cycle in cycles], object)
    categories[rng.random(categories.shape) < 0.3] = "x"
    pays_fees = (is_risky > 0) & (np.arange(user_count) < user_count // 2)
    categories[(rng.random(categories.shape) < 0.3) & pays_fees[:, None]] = "fee"
    seconds = np.sort(rng.integers(10**7, size=categories.shape)).ravel()
    events = pd.DataFrame(
        {
            "user": np.arange(user_count).repeat(events_per_user),
            "time": pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, "s"),
            "kind": categories.ravel(),
        }
    )
    return events, is_risky


def test_pretraining_learns_event_order(tmp_path):
    events, is_risky = make_order_signal_events()
    users_without_fees = np.arange(len(is_risky) // 2, len(is_risky))  # Only the event order predicts their label.
    labels = is_risky[users_without_fees]

    def compute_probe_auc(step_count):
        overrides = [f"train.max_steps={step_count}", "train.precision=fp32"]
        run = autorisk.train(make_source_config(events, time="time"), tmp_path / str(step_count), overrides)
        embeddings = stack_vectors(run.embed(samples=pd.DataFrame({"user": users_without_fees}), allow_drift=True))
        probe = LogisticRegression().fit(embeddings[:100], labels[:100])
        return roc_auc_score(labels[100:], probe.decision_function(embeddings[100:]))

    assert compute_probe_auc(200) > max(0.85, compute_probe_auc(0) + 0.1)


def test_default_finetuning_learns_event_order(tmp_path):
    events, is_risky = make_order_signal_events(2400, 12)
    samples = pd.DataFrame({"user": np.arange(2400), "y": is_risky, "test": np.arange(2400) % 4 == 0})[1200:]
    config = make_source_config(events[events.kind != "fee"], time="time")
    config["split"] = {"column": "test"}
    config["samples"] = {"path": samples, "user": "user", "targets": ["y"]}
    run = autorisk.train(config, tmp_path / "run", ["model.hidden=32", "model.blocks=1", "train.max_steps=0"])
    aucs = {row["method"]: row["auc"] for row in autorisk.evaluate(run, report=False).metrics}
    assert aucs["finetuned"] > aucs["vectors_logistic"] + 0.03

    [metadata_path] = run.model_directory.glob("finetuned/*/finetuned.json")
    metadata = metadata_path.read_bytes()
    is_test = samples.test.to_numpy()
    scores = run.score(method="finetuned").to_pandas()
    assert roc_auc_score(samples.y[is_test], scores.probability[is_test]) == pytest.approx(aucs["finetuned"], abs=1e-4)
    assert metadata_path.read_bytes() == metadata, "scoring must reuse the fine-tuned model"


def make_memorizable_outcome_config():
    """Return a config, the labels and the held-out mask.

    Events before the cut-off are random and identify the user. Events after it reveal the label. Only the feature
    `income` predicts the label.
    """
    rng = np.random.default_rng(0)
    user_count = 500
    income = rng.normal(size=user_count)
    labels = income + rng.normal(size=user_count) < 0
    is_held_out = np.arange(user_count) >= 300
    as_of = pd.Timestamp("2024-03-01") + pd.to_timedelta(200 * is_held_out, "D")
    days = np.tile(np.arange(-40, 40, 10), user_count)
    outcomes = np.where(labels.repeat(8), "fee", "paid")
    events = pd.DataFrame(
        {
            "user": np.arange(user_count).repeat(8),
            "time": as_of.repeat(8) + pd.to_timedelta(days, "D") + pd.Timedelta("1h"),
            "kind": np.where(days < 0, rng.integers(60, size=len(days)).astype(str), outcomes),
        }
    )
    samples = pd.DataFrame({"user": np.arange(user_count), "as_of": as_of, "y": labels, "income": income})
    config = make_source_config(events, time="time")
    config["split"] = {"oot_from": "2024-06-01"}
    config["samples"] = {"path": samples, "user": "user", "as_of": "as_of", "targets": ["y"], "features": ["income"]}
    return config, labels, is_held_out


def test_pretraining_with_visible_outcomes_limits_epochs(tmp_path):
    config, _, _ = make_memorizable_outcome_config()
    run = autorisk.train(config, tmp_path / "run", ["model.hidden=16", "model.blocks=1", "train.max_minutes=2"])
    assert run.summary["steps"] == 50  # The minimum step count.


def test_stacking_ignores_memorized_outcomes(tmp_path):
    config, labels, is_held_out = make_memorizable_outcome_config()
    overrides = ["model.hidden=64", "model.blocks=1", "train.max_steps=200", "train.lr=0.01", "train.tune_minutes=0"]
    overrides += ["tasks.mlm=0", "tasks.quick_thought=0", "train.keep=last"]
    run = autorisk.train(config, tmp_path / "run", overrides)
    with open_labeled_dataset(run) as labeled:
        is_outcome_seen = run.get_seen_outcome_mask(labeled.dataset)
        embeddings = labeled.embeddings
    assert 0.3 < is_outcome_seen[~is_held_out].mean() < 0.7
    assert not is_outcome_seen[is_held_out].any()

    seen_indices = np.flatnonzero(is_outcome_seen)
    probe = LogisticRegression().fit(embeddings[seen_indices[::2]], labels[seen_indices[::2]])
    probe_auc = roc_auc_score(labels[seen_indices[1::2]], probe.decision_function(embeddings[seen_indices[1::2]]))
    assert probe_auc > 0.8, "the test needs a network that has memorized the outcomes"

    aucs = {row["method"]: row["auc"] for row in autorisk.evaluate(run, report=False).metrics}
    assert aucs["vectors_logistic"] < 0.62
    assert aucs["best"] > aucs["features"] - 0.03


@pytest.mark.parametrize(
    ("fields", "columns"),
    [
        ({"note": "text"}, {}),
        ({"amount": "amount"}, {"amount": np.nan}),
        ({"kind": "category", "amount": "amount"}, {"amount": lambda events: events.amount * 1e300}),
        ({"kind": "category", "amount": "amount"}, {"amount": 0.0, "time": pd.Timestamp("1960-01-01 10:00")}),
    ],
    ids=["only text", "all missing", "huge amounts", "single timestamp"],
)
def test_degenerate_events_give_distinct_embeddings(tmp_path, fields, columns):
    events = make_random_events().assign(**columns)
    copied_user = events[events.user == "u0"].assign(user="copy")
    config = make_source_config(pd.concat([events, copied_user]), fields, time="time")
    run = autorisk.train(config, tmp_path / "run", TINY_OVERRIDES)
    table = run.embed()
    embeddings = stack_vectors(table)
    assert np.isfinite(run.summary["validation_loss"])
    assert np.isfinite(embeddings).all()

    # Only the two users with identical events have the same embedding.
    distances = np.abs(embeddings[:, None] - embeddings).max(axis=2)
    user_ids = np.array(table["user"].to_pylist())
    assert user_ids[np.argwhere(np.triu(distances < 1e-3, 1))].tolist() == [["copy", "u0"]]
