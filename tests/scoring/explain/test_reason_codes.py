import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import autorisk
from autorisk import InputError
from autorisk.artifacts.embedder import TorchEmbedder
from tests.fixtures.builders import ALL_FIELDS, TINY_OVERRIDES, make_random_events, make_source_config

pytestmark = pytest.mark.integration

CARD_NUMBER = "4111 1111 1111 1111"
USER_COUNT = 240


class RunWithSignal(NamedTuple):
    run: autorisk.Run
    events: pd.DataFrame
    samples: pd.DataFrame  # Without the labels.
    scores: pd.DataFrame  # Of the target `y`, with four reasons.


@pytest.fixture(scope="module")
def run_with_signal(tmp_path_factory):
    """Every third user has one bounced payment, and defaults. So does every user with a debt above 80."""
    rng = np.random.default_rng(0)
    events = make_random_events(USER_COUNT, 20)
    events.loc[::60, ["kind", "note"]] = "bounced", f"card {CARD_NUMBER}"
    events.loc[30::60, "note"] = f"card {CARD_NUMBER}"
    samples = pd.DataFrame(
        {
            "user": events.user.unique(),
            "at": "2024-08-01",
            "debt": rng.integers(100, size=USER_COUNT),
            "region": rng.choice(["north", "south"], USER_COUNT),
            "bounced": np.arange(USER_COUNT) % 3 == 0,
        }
    )
    labeled_samples = samples.assign(
        y=samples.bounced | (samples.debt > 80),
        loss=100.0 * samples.bounced + rng.normal(size=USER_COUNT),
        grade=np.select([samples.bounced, samples.debt > 60], ["bounced", "indebted"], "fine"),
    )
    config = make_source_config(events, ALL_FIELDS, time="time")
    config["samples"] = {
        "path": labeled_samples,
        "user": "user",
        "as_of": "at",
        "targets": ["y", "grade", {"name": "loss", "kind": "number"}],
        "features": ["debt", "region"],
    }
    run = autorisk.train(config, tmp_path_factory.mktemp("signal") / "run", TINY_OVERRIDES)
    return RunWithSignal(run, events, samples, run.score("y", reasons=4).to_pandas())


def collect_sentences(scores):
    sentences = scores.filter(regex=r"reason_\d$").stack().dropna()
    assert len(sentences)
    return sentences


def test_reasons_identify_injected_signal(run_with_signal):
    _, _, samples, scores = run_with_signal
    bounced_scores = scores[samples.bounced & (samples.debt < 80)]
    assert len(bounced_scores) > 50
    assert (bounced_scores.reason_1_code == "s.kind").all()
    assert bounced_scores.reason_1.str.contains("kind is bounced was (?:1|5%), against a median of 0").all()

    is_indebted = ~samples.bounced & (samples.debt > 85)
    reference_debt = samples.debt[~samples.bounced & (samples.debt <= 80)].quantile(0.5, "nearest")
    expected = [
        f"debt was {debt}, against a median of {reference_debt} for good applicants."
        for debt in samples.debt[is_indebted]
    ]
    assert expected
    assert list(scores.reason_1[is_indebted]) == expected
    assert (scores.reason_1_code[is_indebted] == "debt").all()

    assert scores.reason_2_effect.min() > 0
    assert not (scores.reason_1_effect < scores.reason_2_effect).any()


def test_reasons_quote_only_adverse_values(run_with_signal):
    sentences = collect_sentences(run_with_signal.scores)
    debts = (
        sentences.str.extract(r"^debt was (?P<value>\d+), against a median of (?P<reference>\d+)").dropna().astype(int)
    )
    assert len(debts) > 20
    assert (debts.value > debts.reference).all()
    assert not sentences.str.contains("4111|paid rent|late fee|bounced was 0").any()
    assert sentences.str.contains("against a median of|of good applicants").all()


# `best` is mostly attributed exactly, and `tfidf` only through the surrogate.
@pytest.mark.parametrize("method", ["best", "tfidf"])
def test_effect_approximates_counterfactual_delta(run_with_signal, method):
    run, events, samples, _ = run_with_signal
    scores = run.score("y", method=method, reasons=1).to_pandas()[samples.bounced]

    def compute_score_deltas(**columns):
        sources = {"s": events.assign(**columns)}
        modified = run.score("y", method=method, sources=sources, samples=samples, allow_drift=True).to_pandas()
        return logit(scores.probability) - logit(modified.probability[samples.bounced])

    kind_deltas = compute_score_deltas(kind=events.kind.replace("bounced", "a"))
    amount_deltas = compute_score_deltas(amount=np.roll(events.amount, 20))
    has_kind_reason = scores.reason_1_code == "s.kind"
    assert has_kind_reason.mean() > 0.9
    assert 0.6 < kind_deltas[has_kind_reason].mean() / scores.reason_1_effect[has_kind_reason].mean() < 1.6
    assert (kind_deltas > amount_deltas.abs()).all()


def test_reasons_preserve_scores(run_with_signal):
    run, _, _, scores = run_with_signal
    np.testing.assert_allclose(run.score("y").to_pandas().probability, scores.probability, rtol=1e-6)


def test_reasons_independent_of_batch(run_with_signal):
    run, _, samples, scores = run_with_signal
    single_scores = run.score("y", samples=samples[3:4], reasons=4).to_pandas()
    assert list(collect_sentences(single_scores)) == list(collect_sentences(scores[3:4]))


def test_reasons_respect_cutoff(run_with_signal):
    run, _, samples, _ = run_with_signal
    scores = run.score("y", samples=samples.assign(at="2023-01-01"), reasons=5, allow_drift=True).to_pandas()
    assert not collect_sentences(scores).str.contains("bounced").any()


def test_reasons_explain_regression_target(run_with_signal):
    run, _, samples, _ = run_with_signal
    scores = run.score("loss", reasons=1).to_pandas()[samples.bounced]
    assert (scores.reason_1_code == "s.kind").all()
    assert 40 < scores.reason_1_effect.mean() < 80  # Their loss is 100, and the mean is 33.


def test_reasons_explain_most_probable_class(run_with_signal):
    run, _, samples, _ = run_with_signal
    scores = run.score("grade", reasons=1).to_pandas()
    assert (scores.reason_1_code[samples.bounced] == "s.kind").all()
    assert (scores.reason_1_code[~samples.bounced & (samples.debt > 80)] == "debt").mean() > 0.9


def test_wording_renders_grouped_reasons(run_with_signal, tmp_path):
    run, _, samples, default_scores = run_with_signal
    wording_path = tmp_path / "wording.yaml"
    wording_path.write_text(
        "007: {codes: [s.*], text: 'Account conduct ({detail})'}\ndebt: You owe {value}, and most owe {usual}"
    )
    scores = run.score("y", reasons=4, wording=wording_path).to_pandas()
    assert set(scores.filter(regex="_code").stack().dropna()) <= {"007", "debt", "region"}
    is_bounced = samples.bounced & (samples.debt < 80)
    expected = [f"Account conduct ({detail[:-1]})" for detail in default_scores.reason_1[is_bounced]]
    assert list(scores.reason_1[is_bounced]) == expected
    debtor_index = samples.debt.where(~samples.bounced).idxmax()
    assert re.fullmatch(rf"You owe {samples.debt[debtor_index]}, and most owe \d+", scores.reason_1[debtor_index])


@pytest.mark.parametrize(
    ("wording", "message"),
    [({"dept": "x"}, "no code 'dept'.*debt"), ({"s.kind": "x", "R": {"codes": "s.*"}}, "already")],
)
def test_wording_rejects_invalid_codes(run_with_signal, wording, message):
    with pytest.raises(InputError, match=message):
        run_with_signal.run.score("y", reasons=1, wording=wording)


def test_reasons_warn_on_low_explained_variance(run_with_signal, caplog):
    run, _, samples, _ = run_with_signal
    run.score("y", samples=samples[:1], reasons=1)
    assert "account for only" not in caplog.text
    run.score("y", samples=samples[:1], reasons=1, method="vectors_forest")  # Mostly noise, after three steps.
    assert "account for only" in caplog.text


def test_reasons_reuse_finetuned_embeddings(run_with_signal, tmp_path, monkeypatch):
    run = autorisk.train(run_with_signal.run.path / "config.json", tmp_path / "run", TINY_OVERRIDES)
    autorisk.finetune(run, "y", max_steps=2)
    run.score("y", method="everything")
    embed_calls = []
    original_embed = TorchEmbedder.embed

    def record_embed(*arguments):
        embed_calls.append(arguments)
        return original_embed(*arguments)

    monkeypatch.setattr(TorchEmbedder, "embed", record_embed)
    run.score("y", method="everything")
    calls_without_reasons = len(embed_calls)
    assert run.score("y", method="everything", reasons=2)["reason_1"].null_count < USER_COUNT
    assert len(embed_calls) == 2 * calls_without_reasons > 0


def test_reasons_name_field_without_aggregate(tmp_path):
    """Defaulters buy at 100 small shops, none of which is frequent enough to have an aggregate."""
    rng = np.random.default_rng(0)
    users = np.arange(600)
    is_bad = users % 4 == 0
    event_users = users.repeat(12)
    event_count = len(event_users)
    rare_shops = 100 + rng.integers(100, size=event_count) + 100 * is_bad[event_users]
    shops = np.where(rng.random(event_count) < 0.5, rare_shops, rng.integers(40, size=event_count))
    events = make_random_events(600, 12).assign(user=event_users, shop=[f"shop {shop}" for shop in shops])
    config = make_source_config(events, {"kind": "category", "shop": "category", "amount": "amount"}, time="time")
    config["samples"] = {"path": pd.DataFrame({"user": users, "y": is_bad}), "user": "user", "targets": ["y"]}
    run = autorisk.train(config, tmp_path / "run", [*TINY_OVERRIDES, "model.hidden=32", "train.max_steps=0"])

    pattern = r"In s, the pattern of shop raised the estimated risk more than for 9\d% of good applicants\."
    for method in ("vectors_logistic", "tfidf"):
        scores = run.score(method=method, reasons=1).to_pandas()[is_bad]
        assert (scores.reason_1_code == "s.shop").mean() > 0.95
        assert scores.reason_1.str.fullmatch(pattern).mean() > 0.5
    unknown_user = pd.DataFrame({"user": [-1]})
    scores = run.score(samples=unknown_user, method="tfidf", reasons=4, allow_drift=True).to_pandas()
    assert not scores.filter(regex=r"reason_\d$").stack().str.contains("pattern").any()


def test_reasons_identify_missing_transition(tmp_path):
    """All users have four reminders and four repayments. Only those of good users follow one another."""
    users = np.arange(400)
    is_bad = users % 4 == 0
    other_events = make_random_events(400, 12).assign(user=users.repeat(12))
    reminders = make_random_events(400, 4, seed=1).assign(user=users.repeat(4), kind="reminder")
    repayments = make_random_events(400, 4, seed=2).assign(user=users.repeat(4), kind="repayment")
    repayments["time"] = repayments.time.where(is_bad.repeat(4), reminders.time + pd.Timedelta("1h"))
    tables = {"sms": pd.concat([reminders, other_events[::2]]), "money": pd.concat([repayments, other_events[1::2]])}
    config = {
        "sources": {name: make_source_config(table, time="time")["sources"]["s"] for name, table in tables.items()},
        "samples": {"path": pd.DataFrame({"user": users, "y": is_bad}), "user": "user", "targets": ["y"]},
    }
    run = autorisk.train(config, tmp_path / "run", [*TINY_OVERRIDES, "train.max_steps=0"])
    top_reasons = run.score(method="aggregates", reasons=1).to_pandas().reason_1[is_bad]
    assert top_reasons.str.contains("kind is reminder that are followed .* kind is repayment").mean() > 0.9
