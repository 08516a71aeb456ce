import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import autorisk
from autorisk import InputError
from tests.fixtures.builders import TINY_OVERRIDES


@pytest.fixture(scope="module")
def uninformative_run(loan_portfolio, tmp_path_factory):
    """An older run whose only field is uninformative, trained on data that ends in June."""
    money = loan_portfolio.sources["money"]
    source = loan_portfolio.config["sources"]["money"] | {
        "path": money[money.time < "2024-07-01"],
        "fields": {"amount": "amount"},
    }
    samples = {
        "path": loan_portfolio.loans[loan_portfolio.loans.as_of < "2024-06-01"],
        "user": "user",
        "as_of": "as_of",
        "targets": ["bad"],
    }
    config = {"sources": {"money": source}, "samples": samples}
    return autorisk.train(
        config, tmp_path_factory.mktemp("uninformative") / "run", [*TINY_OVERRIDES, "train.max_steps=0"]
    )


def test_compare_uses_rows_unseen_by_both(loan_portfolio, uninformative_run):
    result = autorisk.compare(uninformative_run, loan_portfolio.run, target="bad")
    loans = loan_portfolio.new_loans
    champion_scores = uninformative_run.score(sources={"money": loan_portfolio.sources["money"]}, samples=loans)[
        "probability"
    ].to_numpy()
    challenger_scores = loan_portfolio.run.score("bad", samples=loans)["probability"].to_numpy()
    auc = result.metrics["auc"]
    assert result.row_count == len(loans)
    assert "the challenger is better" in result.verdict
    assert (auc.champion, auc.challenger) == pytest.approx(
        [roc_auc_score(loans.bad, scores) for scores in (champion_scores, challenger_scores)]
    )
    assert 0 < auc.low < auc.difference < auc.high
    assert result.swaps.swapped_in_bad_rate < result.swaps.swapped_out_bad_rate
    assert "the champion is better" in autorisk.compare(loan_portfolio.run, uninformative_run, target="bad").verdict


def test_compare_uses_paired_weighted_bootstrap(loan_portfolio):
    loans = loan_portfolio.new_loans.assign(weight=lambda rows: np.where(rows.user % 2, 1, 5))
    result = autorisk.compare(loan_portfolio.run, loan_portfolio.run, samples=loans, target="bad")
    scores = loan_portfolio.run.score("bad", samples=loans)["probability"]
    auc = result.metrics["auc"]
    assert auc.champion == pytest.approx(roc_auc_score(loans.bad, scores, sample_weight=loans.weight))
    assert (auc.low, auc.high, result.swaps.swapped_in_rows) == (0, 0, 0)
    assert json.dumps(result.as_json())
    with pytest.raises(InputError, match="no labelled row is new to both"):
        autorisk.compare(loan_portfolio.run, loan_portfolio.run, samples=loan_portfolio.loans[:100], target="bad")
