import numpy as np
import pandas as pd
import pytest
from rich.console import Console
from sklearn.metrics import roc_auc_score

import autorisk
from autorisk import InputError
from autorisk.features.user_features import fit_column_specs, read_column_matrix
from tests.data.builders import make_samples_config
from tests.fixtures.builders import make_random_events, make_source_config

SCORES = np.random.default_rng(0).normal(600, 70, 300).round().clip(300, 850)


def fit_and_read(columns):
    samples = make_samples_config(columns).samples
    specs = fit_column_specs(samples, list(columns), np.ones(len(samples.path), bool))
    matrix, _ = read_column_matrix(samples, specs, {})
    return specs, matrix


def test_read_encodes_formatted_amounts_and_categories():
    specs, matrix = fit_and_read({"pay": ["$1,200.50", "NA", "(3)", "4", "5"], "town": ["Brno"] * 3 + ["Aš", None]})
    assert "brno" not in str(specs).lower()
    np.testing.assert_equal(matrix, [[1200.5, 1, 0], [np.nan, 1, 0], [-3, 1, 0], [4, 0, 0], [5, 0, 1]])


def test_fit_reports_row_of_single_non_number():
    with pytest.raises(InputError, match="row 21: column 'pay' has 'lots'"):
        fit_and_read({"pay": [*map(str, range(20)), "lots"]})


@pytest.mark.parametrize(
    ("template", "missing_text"), [("{}", "."), ("{:.2f} EUR", "-"), ("{}%", "NA"), ("{:.0f} pts", None)]
)
def test_read_parses_units_and_missing_markers(template, missing_text):
    _, matrix = fit_and_read({"x": [*map(template.format, SCORES), *[missing_text] * 100]})
    np.testing.assert_equal(matrix, np.append(SCORES, [np.nan] * 100)[:, None])


@pytest.mark.parametrize("codes", [["no hit"], [9999], [999], [0], [-1, -2], [9998, 9999, "thin file"], [-99999]])
def test_read_adds_indicator_for_each_code(codes):
    _, matrix = fit_and_read({"x": [*map(str, SCORES), *map(str, codes * 400)]})
    np.testing.assert_equal(matrix[:300], np.column_stack([SCORES, np.zeros((300, len(codes)))]))
    assert np.isnan(matrix[300:, 0]).all()
    assert (matrix[300:, 1:].sum(axis=1) == 1).all()
    assert matrix[300:, 1:].sum(axis=0).tolist() == [400] * len(codes)


def test_fit_keeps_regular_extremes_as_numbers():
    amounts = np.random.default_rng(0).lognormal(8, 1, 300).round(-2)
    columns = {"loan": [*amounts, *[100_000] * 20], "arrears": [*amounts, *[0] * 20], "age": [*range(20, 100)] * 4}
    specs, _ = fit_and_read(columns)
    assert specs == dict.fromkeys(columns)


def test_fit_rejects_many_unparsable_numbers():
    with pytest.raises(InputError, match="column 'x' has"):
        fit_and_read({"x": [f"{score:.0f}{'km'[index % 2]}" for index, score in enumerate(SCORES)]})


def test_fit_rejects_mixed_percentages_and_fractions():
    with pytest.raises(InputError, match="numbers with '%' and numbers without"):
        fit_and_read(
            {"x": [f"{score / 10}%" if index % 2 else str(score / 1000) for index, score in enumerate(SCORES)]}
        )


@pytest.fixture(scope="module")
def is_bad():
    return np.random.default_rng(0).random(300) < 1 / (1 + np.exp((SCORES - 560) / 50))


@pytest.fixture(scope="module")
def loan_config(is_bad):
    """A config with a baseline, a feature with codes, and a feature that leaks the target."""
    loans = pd.DataFrame(
        {
            "user": [f"u{index}" for index in range(300)],
            "y": np.where(is_bad, "bad", "good"),
            "score": SCORES,
            "at": "2024-08-01",
            "w": 2.5,
            "loss": is_bad * SCORES,
            "pay": ["no hit", ".", *map(str, SCORES[:3])] * 60,
        }
    )
    sample_keys = {"as_of": "at", "targets": "y", "baseline": "score", "features": ["pay", "loss"], "weight": "w"}
    samples = {"path": loans, "user": "user", **sample_keys}
    return make_source_config(make_random_events(300, 3), time="time") | {"samples": samples}


def test_check_summarizes_user_features(loan_config, is_bad):
    summary = autorisk.check(loan_config)
    scores = {score.name: score for score in summary.samples.targets[0].univariate_scores}
    assert scores["score"].value == pytest.approx(roc_auc_score(is_bad, -SCORES))
    assert [name for name, score in scores.items() if score.is_leak] == ["loss"]
    pay = summary.samples.inputs[1]
    assert (pay.name, pay.kind, pay.missing_rate, pay.special_code_rates) == ("pay", "number", 0.2, {"no hit": 0.2})

    console = Console(width=200)
    with console.capture() as output:
        console.print(summary)
    assert "'loss' alone nearly decides" in output.get()
    assert "code no hit in 20.0%" in output.get()


def test_read_samples_decodes_user_features(loan_config, is_bad):
    rows = list(autorisk.read_samples(loan_config))
    assert [row["features"]["pay"] for row in rows[:3]] == ["no hit", None, SCORES[0]]
    assert [row["targets"]["y"] for row in rows] == is_bad.astype(int).tolist()
    assert rows[0]["as_of"] == "2024-08-01T00:00:00Z"
    assert rows[0]["weight"] == 2.5
    assert rows[0]["features"]["score"] == SCORES[0]


@pytest.mark.parametrize(("as_of", "expected_counts"), [("2024-02-29", {"s": 20}), ("2024-03-01", {})])
def test_check_counts_samples_with_excluded_same_day_events(as_of, expected_counts):
    user_ids = [f"u{index}" for index in range(20)]
    balances = pd.DataFrame({"user": user_ids * 2, "day": ["2024-01-31"] * 20 + ["2024-02-29"] * 20, "kind": "a"})
    samples = {"path": pd.DataFrame({"user": user_ids, "at": as_of}), "user": "user", "as_of": "at"}
    summary = autorisk.check(make_source_config(balances, time="day") | {"samples": samples})
    assert summary.samples.same_day_counts == expected_counts


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_duration_is_read_as_days(unit):
    durations = pd.to_timedelta(["36h", "400D", None]).as_unit(unit)
    _, matrix = fit_and_read({"account_age": durations})
    np.testing.assert_array_equal(matrix, [[1.5], [400], [np.nan]])
