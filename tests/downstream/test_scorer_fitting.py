"""Constraints, staleness and reproducibility of a scorer, on one tiny run whose files are rewritten for each test."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import autorisk
from autorisk import InputError
from autorisk.downstream import cross_fit, fit_explainers
from tests.fixtures.builders import TINY_OVERRIDES

pytestmark = pytest.mark.integration

USER_COUNT = 360
RNG = np.random.default_rng(0)
DEBT, BALANCE = RNG.normal(size=(2, USER_COUNT)).round(2)
IS_HELD_OUT = np.arange(USER_COUNT) % 3 == 0
LOANS = pd.DataFrame(
    {
        "user": np.arange(USER_COUNT),
        "at": np.where(IS_HELD_OUT, "2024-07-01", "2024-05-01"),
        "y": (RNG.random(USER_COUNT) < expit(2 * DEBT + BALANCE)).astype(int),
        "debt": DEBT,
        "age": RNG.integers(20, 70, USER_COUNT),
    }
)
EVENTS = pd.DataFrame(
    {"user": LOANS.user, "time": "2024-01-01 10:00", "balance": BALANCE, "shop": RNG.choice(["a", "b"], USER_COUNT)}
)


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fitting")
    LOANS.to_csv(directory / "loans.csv", index=False)
    EVENTS.to_csv(directory / "events.csv", index=False)
    fields = {"balance": "amount", "shop": "category"}
    samples = {"user": "user", "as_of": "at", "targets": ["y"], "features": ["debt", "age"]}
    config = {
        "sources": {"bank": {"path": directory / "events.csv", "user": "user", "time": "time", "fields": fields}},
        "samples": {"path": directory / "loans.csv", **samples},
        "split": {"oot_from": "2024-06-01"},
    }
    return autorisk.train(config, directory / "run", [*TINY_OVERRIDES, "model.hidden=8"])


@pytest.fixture
def run(trained_run):
    """The run with its original files, and without a scorer."""
    write_table(trained_run, "loans", LOANS)
    write_table(trained_run, "events", EVENTS)
    set_config(trained_run, scorer={})
    shutil.rmtree(trained_run.model_directory / "scorers", ignore_errors=True)
    return trained_run


def write_table(run, name, table):
    table.to_csv(run.path.parent / f"{name}.csv", index=False)


def set_config(run, **sections):
    path = run.run_directory.config_path
    path.write_text(json.dumps(json.loads(path.read_text()) | sections))


def compute_probabilities(run, loans=LOANS, events=EVENTS, **options):
    return run.score(samples=loans, sources={"bank": events}, allow_drift=True, **options)["probability"].to_numpy()


def test_excluded_inputs_cannot_change_score(run, caplog):
    set_config(run, scorer={"exclude": ["bank.balance.*", "debt"]})
    expected = compute_probabilities(run)
    actual = compute_probabilities(run, LOANS.drop(columns="debt"), EVENTS.assign(balance=-BALANCE))
    np.testing.assert_array_equal(actual, expected)
    assert "TF-IDF and the network are left out" in caplog.text
    with pytest.raises(InputError, match=r"no 'everything'; it cannot honour `scorer\.exclude`"):
        run.score(method="everything")


def test_monotone_constraints_hold_for_probability(run):
    """Both constraints contradict the data. The earlier balance also sets the trend and the deviation."""
    events = pd.concat([EVENTS.assign(time="2023-12-01 10:00", balance=RNG.normal(size=USER_COUNT).round(2)), EVENTS])
    write_table(run, "events", events)
    set_config(run, scorer={"monotone": {"debt": "decreasing", "bank.balance.*": "decreasing"}})
    [target] = autorisk.evaluate(run, report=False).targets
    assert [result.method for result in target.methods] == ["features", "aggregates", "without_network"]
    assert any("network are left out" in note for note in target.notes)

    original = compute_probabilities(run, LOANS, events, method="without_network")
    raised_events = events.assign(balance=events.balance + np.repeat([1, 0], USER_COUNT))
    for loans, changed_events in ((LOANS.assign(debt=DEBT + 1), events), (LOANS, raised_events)):
        changes = compute_probabilities(run, loans, changed_events, method="without_network") - original
        assert changes.max() < 1e-6


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"exclude": ["dept"]}, "exclude: 'dept' matches no aggregate and no feature; did you mean 'debt'"),
        ({"monotone": {"bank.balanse.*": "increasing"}}, "monotone: .* matches no aggregate"),
        ({"monotone": {"debt": "increasing", "d*": "decreasing"}}, "'debt' matches both directions"),
    ],
)
def test_score_rejects_invalid_patterns(run, section, message):
    set_config(run, scorer=section)
    with pytest.raises(InputError, match=message):
        run.score()


def test_evaluate_measures_stale_scorer(run):
    def compute_delivered_auc(**options):
        return roc_auc_score(LOANS.y[IS_HELD_OUT], compute_probabilities(run, **options)[IS_HELD_OUT])

    write_table(run, "loans", LOANS.assign(debt=DEBT[::-1]))
    run.score()
    write_table(run, "loans", LOANS)
    [stale] = autorisk.evaluate(run, report=False).targets
    stale_auc = stale.method(stale.shipped).metrics["auc"]
    assert stale_auc == pytest.approx(compute_delivered_auc(), abs=1e-3)
    assert "is stale: the features have changed" in stale.verdict

    refit_auc = compute_delivered_auc(refit=True)
    assert refit_auc > stale_auc + 0.1
    assert f"with AUC {refit_auc:.3f}" in stale.verdict
    [current] = autorisk.evaluate(run, report=False).targets
    assert current.method(current.shipped).metrics["auc"] == pytest.approx(refit_auc, abs=1e-3)
    assert "stale" not in current.verdict

    write_table(run, "loans", LOANS.assign(y=np.where(LOANS.y, "bad", "good")))  # The saved scorer has other classes.
    assert "which `score --refit` uses" in autorisk.evaluate(run, report=False).verdict


def test_scoring_new_applicants_warns_only_if_development_sample_changed(run, caplog):
    compute_probabilities(run, method="features")
    write_table(run, "events", pd.concat([EVENTS, EVENTS.assign(time="2024-08-01 10:00")]))
    write_table(run, "loans", LOANS.assign(debt=np.where(IS_HELD_OUT, 0, DEBT)))
    compute_probabilities(run, method="features")
    assert "stale" not in caplog.text
    write_table(run, "events", EVENTS.assign(balance=BALANCE + 0.01 * (EVENTS.user == 1)))
    compute_probabilities(run, method="features")
    assert "is stale: the events have changed" in caplog.text


def test_scorer_is_independent_of_thread_count_and_schedule(run, monkeypatch):
    fingerprints = set()
    for thread_count, max_cells in ((1, 10**9), (4, 0)):
        monkeypatch.setattr(cross_fit, "get_compute_thread_count", lambda count=thread_count: count)
        monkeypatch.setattr(cross_fit, "_MAX_CONCURRENT_CELLS", max_cells)
        shutil.rmtree(run.path / "fits", ignore_errors=True)
        fingerprints.add(run.score(method="everything", refit=True)["scorer"][0].as_py())
    assert len(fingerprints) == 1


def test_field_effects_permute_only_largest_fields(run, monkeypatch):
    permuted_fields = []
    original = fit_explainers.iter_field_replacements

    def record_replacements(*arguments):
        for replacement in original(*arguments):
            permuted_fields.append(replacement[1])
            yield replacement

    monkeypatch.setattr(fit_explainers, "iter_field_replacements", record_replacements)
    monkeypatch.setattr(fit_explainers, "_MAX_PERMUTED_FIELDS", 1)
    run.score(method="aggregates")
    assert permuted_fields == ["balance"]
