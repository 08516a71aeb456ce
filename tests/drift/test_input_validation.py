import json

import numpy as np
import pandas as pd
import pytest

import autorisk
from autorisk import InputError
from autorisk.scoring.results import ResultBuilder, ScoreOptions
from autorisk.serving.handler import RequestHandler
from autorisk.serving.request import ScoringRequest
from tests.fixtures.builders import TINY_OVERRIDES, convert_to_records
from tests.fixtures.portfolio import DAY


def score_portfolio(loan_portfolio, samples=None, allow_drift=False, **replaced_sources):
    samples = loan_portfolio.new_loans if samples is None else samples
    options = {"sources": loan_portfolio.sources | replaced_sources, "samples": samples, "allow_drift": allow_drift}
    return loan_portfolio.run.score("bad", **options).to_pandas()


CORRUPTION_BY_MESSAGE = {
    r"money\.amount: the typical size is about \d,\d+ .* against 5\d in": lambda rows: rows.assign(
        amount=rows.amount * 100
    ),
    r"money\.amount: the typical size is about 0\.\d+ ": lambda rows: rows.assign(amount=rows.amount / 100),
    r"money\.amount: the missing share is 100%, against 0%": lambda rows: rows.assign(amount=np.nan),
    r"money\.amount: the share of zeros is 100%, against 0%": lambda rows: rows.assign(amount=0.0),
    r"money\.amount: the negative share is 0%, against 100%": lambda rows: rows.assign(amount=-rows.amount),
    r"money\.amount: the typical size is about 1\d\d": lambda rows: rows.assign(amount=rows.amount * 2.5),
    r"money\.amount: is 55 for all \d+ users": lambda rows: rows.assign(amount=-55.0),
    r"money\.kind: the share of unknown values is 100%": lambda rows: rows.assign(kind=rows.kind.str.upper()),
    r"money: the share of repeated events is 100%, against 0%": lambda rows: pd.concat([rows, rows]),
    r"money: is stale: its newest event is 1\d\d days": lambda rows: rows.assign(time=rows.time - 120 * DAY),
    r"money: the number of events is about 2 ": lambda rows: rows.sort_values("time").groupby("user").tail(2),
    r"money: has events of 0 .* 100% of the samples had": lambda rows: rows[:0],
}


@pytest.mark.parametrize("message", CORRUPTION_BY_MESSAGE)
def test_embed_rejects_corrupt_source(loan_portfolio, message):
    sources = loan_portfolio.sources | {"money": CORRUPTION_BY_MESSAGE[message](loan_portfolio.sources["money"])}
    with pytest.raises(InputError, match=message):
        loan_portfolio.run.embed(sources=sources, samples=loan_portfolio.new_loans)


def test_score_rejects_mismatched_ids_in_sparse_source(loan_portfolio):
    sms = loan_portfolio.sources["sms"]
    with pytest.raises(InputError, match="sms: has events of 0 "):
        score_portfolio(loan_portfolio, sms=sms.assign(user="0" + sms.user.astype(str)))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda loans: loans.assign(income=loans.income / 1000), "income: the typical size is about [23]"),
        (lambda loans: loans.assign(income=3000), "income: is 3,000 for all"),
        (lambda loans: loans.assign(income=np.nan), "income: the missing share is 100%, against 0%"),
        (lambda loans: loans.assign(grade=loans.grade + " risk"), "grade: the share of unknown values is 100%"),
        (lambda loans: loans[:1].assign(income=5e7), "income: is 50,000,000, and no value in training was over"),
    ],
)
def test_score_rejects_corrupt_feature_only_if_used(loan_portfolio, corrupt, message):
    samples = corrupt(loan_portfolio.new_loans)
    with pytest.raises(InputError, match=message):
        loan_portfolio.run.score("bad", samples=samples, method="features")
    assert len(loan_portfolio.run.score("bad", samples=samples, method="tfidf")) == len(samples)


def test_score_accepts_small_or_risky_batches(loan_portfolio):
    scores = score_portfolio(loan_portfolio)
    assert (scores["flags"] != "").mean() < 0.05
    riskiest = loan_portfolio.new_loans.iloc[np.argsort(-scores.probability)[: len(scores) // 10]]
    without_sms = loan_portfolio.new_loans[~loan_portfolio.new_loans.user.isin(loan_portfolio.sources["sms"].user)]
    for samples in (riskiest, without_sms, riskiest[:12], loan_portfolio.new_loans[:1]):
        assert len(loan_portfolio.run.score("bad", samples=samples)) == len(samples)


def test_score_warns_only_on_shifted_batch(loan_portfolio, caplog):
    score_portfolio(loan_portfolio)
    assert "differs from training" not in caplog.text
    money = loan_portfolio.sources["money"]
    score_portfolio(loan_portfolio, money=money.assign(amount=money.amount * 0.67))
    assert "differs from training. money.amount: the distribution has shifted" in caplog.text


def test_score_flags_only_out_of_range_rows(loan_portfolio):
    money = loan_portfolio.sources["money"]
    corrupt_users = loan_portfolio.new_loans.user[:5]
    scores = score_portfolio(
        loan_portfolio, money=money.assign(amount=money.amount * np.where(money.user.isin(corrupt_users), 100, 1))
    )
    assert list(scores.user[scores["flags"].str.contains("money.amount: too large")]) == list(corrupt_users.astype(str))
    unvalidated_scores = score_portfolio(loan_portfolio, money=pd.concat([money, money]), allow_drift=True)
    assert unvalidated_scores["flags"].str.contains("money: repeated events").all()


def test_embed_rejects_omitted_source(loan_portfolio):
    money = loan_portfolio.sources["money"]
    loans = loan_portfolio.new_loans[:3]
    for samples in (loans.assign(user=loans.user + 1000), loans.assign(as_of=loans.as_of + 365 * DAY)):
        with pytest.raises(InputError, match=r"sources\.sms: was not given"):
            loan_portfolio.run.embed(sources={"money": money}, samples=samples, allow_drift=True)
    assert len(loan_portfolio.run.embed(sources={"money": money}, samples=loans)) == 3


def test_embed_rejects_config_without_cutoffs(loan_portfolio):
    config = loan_portfolio.config | {"samples": loan_portfolio.config["samples"] | {"as_of": None}, "split": None}
    with pytest.raises(InputError, match="trained with cut-offs"):
        autorisk.load(loan_portfolio.run.model_directory).embed(config)


def test_references_exclude_category_values_or_extremes(loan_portfolio):
    score_portfolio(loan_portfolio)
    files = [
        loan_portfolio.run.model_directory / "profile.json",
        *loan_portfolio.run.model_directory.glob("scorers/*/scorer.json"),
    ]
    numbers = set()
    for path in files:
        json.loads(path.read_text(), parse_float=lambda text: numbers.add(abs(float(text))))
    amounts = loan_portfolio.sources["money"].amount
    assert len(numbers) > 50
    assert not numbers & {-amounts.min(), -amounts.max(), loan_portfolio.loans.income.max()}
    assert "cash" not in files[0].read_text()


def test_score_numeric_target_matches_request_handler(loan_portfolio):
    options = ScoreOptions("loss", "aggregates")
    scores = loan_portfolio.run.score("loss", samples=loan_portfolio.new_loans, method="aggregates").to_pandas()
    assert "probability" not in scores and "points" not in scores
    assert (
        np.sqrt(np.mean((scores.prediction - loan_portfolio.new_loans.loss.to_numpy()) ** 2))
        < 0.7 * loan_portfolio.loans.loss.std()
    )
    loan = loan_portfolio.new_loans.iloc[0]
    events = {name: convert_to_records(rows[rows.user == loan.user]) for name, rows in loan_portfolio.sources.items()}
    builder = ResultBuilder(loan_portfolio.run, options.get_repository(loan_portfolio.run).load(), options)
    response = RequestHandler(loan_portfolio.run).score(ScoringRequest(as_of=str(loan.as_of), events=events), builder)
    assert response["prediction"] == pytest.approx(scores.prediction[0], abs=1e-2)


def test_periodic_samples_support_scoring_monitoring(loan_portfolio, tmp_path):
    churn_target = {"name": "stops", "source": "money", "horizon": "1mo", "aggregate": "count", "at_most": 0}
    money = loan_portfolio.sources["money"]
    samples = {"every": "1mo", "active_within": "30d", "targets": [churn_target]}
    config = {
        "sources": {"money": loan_portfolio.config["sources"]["money"]},
        "samples": samples,
        "split": loan_portfolio.config["split"],
    }
    run = autorisk.train(config, tmp_path / "run", [*TINY_OVERRIDES, "train.max_steps=0"])
    scores = run.score(sources={"money": money}, as_of="2024-08-15", method="tfidf")
    active = money.user[money.time.between("2024-07-16", "2024-08-15", inclusive="left")]
    assert set(scores["user"].to_pylist()) == set(active.astype(str))
    result = autorisk.monitor(run.model_directory, config=config, method="tfidf")
    assert "2024-08" in result.outcomes and "2024-11" not in result.outcomes
