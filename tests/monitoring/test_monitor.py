import json
import shutil
from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import autorisk
from autorisk.cli import app
from autorisk.data import dataset
from autorisk.drift.results import DriftStatus, DriftTest, Finding
from autorisk.reporting.monitoring_report import write_monitoring_report

MONTHS = ["2024-07", "2024-08", "2024-09", "2024-10"]


def monitor_portfolio(loan_portfolio, samples=None, out=None, target="bad", method="best", **replaced_sources):
    samples = loan_portfolio.new_loans if samples is None else samples
    return autorisk.monitor(
        loan_portfolio.run,
        out,
        sources=loan_portfolio.sources | replaced_sources,
        samples=samples,
        target=target,
        method=method,
    )


def get_first_alert_months(result):
    return {row.subject: row.period for row in reversed(result.drift) if row.status == "alert"}


def test_monitor_stable_data_raises_no_alert(loan_portfolio):
    result = monitor_portfolio(loan_portfolio)
    subjects = ["score", "income", "grade", "money.(events)", "money.kind", "money.amount", "sms.(events)", "sms.kind"]
    assert [(row["period"], row["subject"]) for row in result.rows] == list(product(MONTHS, subjects))
    assert not get_first_alert_months(result)

    july = loan_portfolio.new_loans[loan_portfolio.new_loans.as_of < "2024-08-01"]
    scores = loan_portfolio.run.score("bad", samples=july)["probability"].to_numpy()
    row = result.rows[0]
    assert row["auc"] == pytest.approx(roc_auc_score(july.bad, scores))
    assert row["auc_low"] < row["auc"] < row["auc_high"]
    assert (row["predicted"], row["observed"]) == pytest.approx((scores.mean(), july.bad.mean()))


def test_monitor_model_directory_excludes_training_outcomes(loan_portfolio, tmp_path):
    expected = monitor_portfolio(loan_portfolio, loan_portfolio.loans)
    model_directory = shutil.copytree(loan_portfolio.run.model_directory, tmp_path / "deployed")
    result = autorisk.monitor(model_directory, config=loan_portfolio.config, target="bad")
    assert list(result.outcomes) == MONTHS
    assert result.outcomes == expected.outcomes
    training_count = len(loan_portfolio.loans) - len(loan_portfolio.new_loans)
    assert sum(counts.training for counts in expected.excluded.values()) == training_count
    assert f"{training_count} samples may be training rows" in result.summary


def test_monitor_outcomes_independent_of_sample_order(loan_portfolio, monkeypatch):
    expected = monitor_portfolio(loan_portfolio).outcomes
    monkeypatch.setattr(dataset, "_SAMPLE_CHUNK_SIZE", 200)
    for month, outcome in monitor_portfolio(
        loan_portfolio, loan_portfolio.new_loans.sample(frac=1, random_state=0)
    ).outcomes.items():
        assert (outcome.metric, outcome.predicted) == pytest.approx(
            (expected[month].metric, expected[month].predicted), 1e-3
        )


@pytest.mark.parametrize(
    ("subject", "corrupt"),
    [
        (
            "money.amount",
            lambda rows, is_affected: rows.assign(amount=rows.amount.mask(is_affected, rows.amount * 100)),
        ),
        ("money.amount", lambda rows, is_affected: rows.assign(amount=rows.amount.mask(is_affected))),
        (
            "money.kind",
            lambda rows, is_affected: rows.assign(kind=rows.kind.mask(is_affected & (rows.kind == "fee"), "new")),
        ),
        ("money.(events)", lambda rows, is_affected: rows[~is_affected]),
    ],
)
def test_monitor_alerts_in_first_corrupt_month(loan_portfolio, subject, corrupt):
    money = loan_portfolio.sources["money"]
    alerts = get_first_alert_months(monitor_portfolio(loan_portfolio, money=corrupt(money, money.time >= "2024-09-01")))
    assert alerts[subject] == min(alerts.values()) == "2024-09"


def test_monitor_detects_new_value_outside_samples(loan_portfolio):
    sparse_samples = loan_portfolio.new_loans.groupby(loan_portfolio.new_loans.as_of.dt.month).head(2)
    money = loan_portfolio.sources["money"]
    is_new = (money.time >= "2024-08-01") & (money.kind == "fee") & ~money.user.isin(sparse_samples.user)
    sparse_samples = sparse_samples.assign(
        as_of=sparse_samples.as_of.dt.to_period("M").dt.start_time + pd.Timedelta(days=25)
    )
    assert "money.kind" not in get_first_alert_months(monitor_portfolio(loan_portfolio, sparse_samples))
    result = monitor_portfolio(loan_portfolio, sparse_samples, money=money.assign(kind=money.kind.mask(is_new, "new")))
    assert get_first_alert_months(result)["money.kind"] == "2024-08"


def test_monitor_distinct_unknown_values_not_duplicates(loan_portfolio):
    def get_source_finding(*kinds):
        sms = pd.concat([loan_portfolio.sources["sms"].assign(kind=kind) for kind in kinds])
        return next(
            row.finding for row in monitor_portfolio(loan_portfolio, sms=sms).drift if row.subject == "sms.(events)"
        )

    assert "repeated" in get_source_finding("new", "new")
    assert "repeated" not in get_source_finding("new", "other")


def test_monitor_alerts_on_empty_source(loan_portfolio):
    rows = monitor_portfolio(loan_portfolio, sms=loan_portfolio.sources["sms"][:0]).rows
    assert [row["status"] for row in rows if row["subject"] == "sms.(events)"] == ["alert"] * 4
    assert sum(row["subject"] == "sms.kind" for row in rows) == 4


def test_monitor_detects_label_or_feature_shift(loan_portfolio):
    loans = loan_portfolio.new_loans
    month = loans.as_of.dt.month
    shifted_loans = loans.assign(
        bad=loans.bad.mask((month == 9) & (loans.user % 2 == 0), 1).mask(month == 10),
        income=loans.income.mask(month == 8, loans.income * 2),
        loss=loans.loss.mask(month == 8, loans.loss + 200),
    )
    result = monitor_portfolio(loan_portfolio, shifted_loans, method="aggregates")
    assert get_first_alert_months(result) == {"income": "2024-08", "score": "2024-09"}
    assert list(result.outcomes) == MONTHS[:3]
    numeric = monitor_portfolio(loan_portfolio, shifted_loans, target="loss", method="aggregates")
    assert get_first_alert_months(numeric)["score"] == "2024-08"
    assert numeric.rows[0]["r2"] > 0.5


def test_monitor_weights_correct_downsampling(loan_portfolio):
    downsampled = loan_portfolio.new_loans[
        (loan_portfolio.new_loans.bad == 1) | (loan_portfolio.new_loans.user % 4 == 0)
    ]
    weighted = monitor_portfolio(loan_portfolio, downsampled.assign(weight=np.where(downsampled.bad, 1, 4)))
    unweighted = monitor_portfolio(loan_portfolio, downsampled)
    true_rate = loan_portfolio.new_loans.bad.mean()
    rates = [np.mean([outcome.observed for outcome in result.outcomes.values()]) for result in (weighted, unweighted)]
    assert abs(rates[0] - true_rate) < 0.02 < 0.2 < rates[1] - true_rate
    assert "score" not in get_first_alert_months(weighted)
    assert "score" in get_first_alert_months(unweighted)


def test_monitor_command_exits_1_on_alert(loan_portfolio, tmp_path):
    loan_portfolio.loans.assign(income=loan_portfolio.loans.income * 100).to_csv(tmp_path / "cents.csv")
    arguments = ["monitor", str(loan_portfolio.run.path), "--target", "bad", "--out", str(tmp_path)]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    result = CliRunner().invoke(app, [*arguments, "--samples", str(tmp_path / "cents.csv")])
    assert result.exit_code == 1 and "alert: income, 2024-03 and 7 more" in result.stdout
    assert {"period", "subject", "psi", "status"} <= json.loads((tmp_path / "monitor.json").read_text())[0].keys()
    page = (tmp_path / "monitor.html").read_text()
    assert page.index("What needs attention") < page.index("income is outside") < page.index("<h2>Outcomes")


def test_monitoring_report_escapes_names(loan_portfolio, tmp_path):
    result = monitor_portfolio(loan_portfolio)
    result.run_name = result.drift[1].subject = '"><script>alert(1)</script>'
    result.drift[1].add_finding(DriftTest.RANGE, Finding(DriftStatus.ALERT, result.run_name))
    write_monitoring_report(result, tmp_path)
    page = (tmp_path / "monitor.html").read_text()
    assert "<script>alert" not in page and "&lt;script&gt;alert" in page
