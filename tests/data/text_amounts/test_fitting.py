import numpy as np
import pandas as pd
import pytest
from rich.console import Console

import autorisk
from autorisk.config import load_config
from autorisk.data.build import prepare_training_store
from tests.fixtures.builders import make_source_config, stack_vectors
from tests.fixtures.stores import build_test_store

USER_COUNT = 100
MESSAGES_PER_USER = 12


def make_messages(*templates):
    """Return messages of random `templates` in the column `body`, and the true values in other columns."""
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(USER_COUNT), MESSAGES_PER_USER)
    count = len(users)
    messages = pd.DataFrame(
        {
            "user": [f"u{user:03}" for user in users],
            "balance": np.round(rng.lognormal(8, 1, USER_COUNT)[users] * rng.lognormal(0, 0.2, count)),
            "loan": np.round(rng.lognormal(8, 1, USER_COUNT)[users] * rng.lognormal(0, 0.2, count)),
            "payment": np.round(rng.lognormal(6, 1, count)),
            "days": rng.integers(1, 90, count),
            "code": rng.integers(10**5, 10**6, count),
            "pin": rng.integers(10**3, 10**4, count),
            "account": rng.integers(10**6, 10**9, USER_COUNT)[users],
            "serial": 9000 + 7 * np.arange(count),
            "surname": np.where(users < 3, "okonkwo", "agent"),
            "template": rng.choice(templates, count),
        }
    )
    return messages.assign(body=[row["template"].format(**row) for row in messages.to_dict("records")])


def fit_source(directory, messages, **settings):
    config = make_source_config(messages[["user", "body"]], {"body": {"kind": "text", **settings}})
    return build_test_store(config, directory).sources[0]


def test_fit_merges_wordings_and_separates_quantities(tmp_path):
    messages = make_messages(
        "Ksh{payment:,.2f} sent to JANE. New balance is Ksh{balance:,.2f}",
        "Your account balance is {balance:.0f}",
        "Your account balance is {balance:.0f}.",
        "Your loan balance is Ksh{loan:,.2f}, overdue {days} days",
    )
    values = fit_source(tmp_path, messages).values.to_pandas()
    is_loan = messages.template.str.contains("loan")
    assert set(values) == {"body", "body_balance", "body_loan_balance", "body_sent", "body_overdue"}
    np.testing.assert_array_equal(values.body_balance, messages.balance.where(~is_loan))
    np.testing.assert_array_equal(values.body_loan_balance, messages.loan.where(is_loan))
    np.testing.assert_array_equal(values.body_overdue, messages.days.where(is_loan))
    np.testing.assert_array_equal(values.body_sent, messages.payment.where(messages.template.str.contains("sent")))


def test_fit_finds_no_amount_in_codes(tmp_path):
    messages = make_messages(
        "Your code is {code}", "Your code is {pin}", "Your account {account} is open", "Order {serial}", "Dial 100"
    )
    assert fit_source(tmp_path, messages).values.column_names == ["body"]


def test_fit_stores_no_word_of_few_users(tmp_path):
    messages = make_messages("paid {surname} Ksh{payment}", "from maria Ksh{loan}")
    source = fit_source(tmp_path, messages)
    stored = (tmp_path / "run" / "store" / "fields.json").read_text(encoding="utf-8")
    assert "okonkwo" not in stored
    assert "maria" not in stored
    is_payment = messages.template.str.contains("paid")
    amounts = source.values.drop_columns("body").to_pandas().sum(axis=1)
    np.testing.assert_array_equal(amounts, messages.payment.where(is_payment, messages.loan))


def test_numbers_false_adds_no_field(tmp_path):
    assert fit_source(tmp_path, make_messages("balance ${balance}"), numbers=False).values.column_names == ["body"]


def test_amount_name_avoids_configured_field(tmp_path):
    config = make_source_config(
        make_messages("balance ${balance}").assign(body_balance=1), {"body": "text", "body_balance": "amount"}
    )
    assert build_test_store(config, tmp_path).sources[0].values.column_names[1:] == ["body_balance", "body_balance_2"]


def test_warm_start_store_has_previous_amounts(tmp_path):
    previous = fit_source(tmp_path, make_messages("balance ${balance}")).fitted
    messages = make_messages("balance ${balance}", "fee ${payment}")
    messages.to_parquet(tmp_path / "new.parquet")
    config = load_config(make_source_config(tmp_path / "new.parquet", {"body": "text"}))
    store = prepare_training_store(config, tmp_path / "store", [previous])
    assert store.sources[0].values.column_names == ["body", "body_balance"]


def test_check_shows_amounts():
    messages = make_messages("New balance Rp{balance:.0f}")
    console = Console(width=200, record=True)
    console.print(autorisk.check(make_source_config(messages, {"body": "text"})))
    assert f'from "new balance #"; median {messages.balance.median():,.10g}' in console.export_text()


@pytest.mark.integration
def test_embed_depends_on_amount_but_not_on_spelling(synthetic_run, synthetic_tables):
    sources, loans = synthetic_tables
    sources = {name: table[table.account_id == 1] for name, table in sources.items()}

    def embed_with_balance(balance):
        bodies = sources["sms"].body.str.replace(r"Ksh[\d,.]+", f"Ksh{balance}", regex=True)
        tables = sources | {"sms": sources["sms"].assign(body=bodies)}
        return stack_vectors(synthetic_run.embed(sources=tables, samples=loans[:1]))

    expected = embed_with_balance("1500")
    np.testing.assert_array_equal(embed_with_balance(" 1,500.00"), expected)
    assert not np.array_equal(embed_with_balance("1900"), expected)
