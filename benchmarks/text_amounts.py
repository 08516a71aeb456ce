"""Amounts in text, on generated messages: `accuracy` against the true balance, and `speed` of preparing a store.

The data is synthetic, so `accuracy` shows that the balance is read, and says nothing about real portfolios.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import autorisk
from autorisk.config import load_config
from autorisk.data.build import prepare_training_store
from benchmarks.tables import format_table

# The template, and a translation of the characters of `1,234.50`.
_FORMATS = {
    "Ghana": ("Payment made for GHS {amount} to {name}. Current Balance: GHS {balance}. Transaction ID: {code}", {}),
    "Nigeria": ("Acct:**{pin}\nDR Amt:N{amount}\nDesc:POS/{name}\nAvail Bal:N{balance}\nDate:{day}-Mar-24", {}),
    "Tanzania": ("QK{code}TZ Imethibitishwa. Umetuma Tsh{amount} kwa {name}. Salio lako ni Tsh{balance}", {",": ""}),
    "Brazil": (
        "Compra de R$ {amount} em {name} aprovada {day}/03. Saldo disponível R$ {balance}",
        {",": ".", ".": ","},
    ),
    "Senegal": ("Transfert de {amount}F vers 77{code}1 reussi. Nouveau solde: {balance}F", {",": " ", ".": ","}),
    "Vietnam": ("TK {code}|GD: -{amount}VND {day}/03/24 10:15|SD: {balance}VND|ND: {name}", {}),
    "Turkey": ("{pin} kartınızla {amount} TL harcandı. Kalan bakiyeniz {balance} TL'dir.", {",": ".", ".": ","}),
    "Korea": ("[은행] 03/{day} 출금 {amount}원 {name} 잔액 {balance}원", {}),
    "Bangladesh": ("ক্যাশ আউট {amount} টাকা সফল। ব্যালেন্স {balance} টাকা", dict(zip("0123456789", "০১২৩৪৫৬৭৮৯", strict=True))),
    "no currency": ("ref {code} paid {amount} to {name}, {balance} remaining in wallet", {",": ""}),
}
_MESSAGES_PER_USER = 8


def generate_tables(format_name: str, user_count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return messages, and samples whose risk depends on `balance`, the balance in the user's latest message."""
    template, translation = _FORMATS[format_name]
    translation_table = str.maketrans(translation)
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(user_count), _MESSAGES_PER_USER)
    log_balances = rng.normal(10.4, 0.45, user_count)[users] + rng.normal(0, 0.2, len(users))
    names = ["".join(letters) for letters in rng.choice(list("ABDEIKLMNORSTU"), (50_000, 7))]
    bodies = [
        template.format(
            amount=f"{amount:,.2f}".translate(translation_table),
            balance=f"{balance:,.2f}".translate(translation_table),
            name=names[code % len(names)],
            code=code,
            pin=1000 + user % 9000,
            day=1 + code % 28,
        )
        for user, amount, balance, code in zip(
            users.tolist(),
            rng.lognormal(6, 1, len(users)).tolist(),
            np.exp(log_balances).tolist(),
            rng.integers(10**5, 10**6, len(users)).tolist(),
            strict=True,
        )
    ]
    hours = 72 * (np.arange(len(users)) % _MESSAGES_PER_USER) + rng.uniform(0, 70, len(users))
    times = pd.Timestamp("2024-03-01") + pd.to_timedelta(hours, "h").round("s")
    latest = log_balances[_MESSAGES_PER_USER - 1 :: _MESSAGES_PER_USER]
    samples = pd.DataFrame({"user": range(user_count), "as_of": pd.Timestamp("2024-04-01"), "balance": np.exp(latest)})
    samples["bad"] = (rng.random(user_count) < 1 / (1 + np.exp(1 + 2 * (latest - 10.4)))).astype(int)
    samples["test"] = samples.user % 3 == 0
    return pd.DataFrame({"user": users, "time": times, "body": bodies}), samples


def create_sources(messages: Any, numbers: bool) -> dict[str, Any]:
    """Return the `sources` of a config for a table of messages."""
    fields = {"body": {"kind": "text", "numbers": numbers}}
    return {"sms": {"path": messages, "user": "user", "time": "time", "fields": fields}}


def measure_accuracy(format_name: str, user_count: int, directory: Path) -> list[str]:
    """Return a table row with the amounts found, and the test AUC of the model and of the true balance."""
    messages, samples = generate_tables(format_name, user_count)
    config = {
        "sources": create_sources(messages, numbers=True),
        "samples": {"path": samples.drop(columns="balance"), "user": "user", "as_of": "as_of", "targets": ["bad"]},
        "split": {"column": "test"},
    }
    run = autorisk.train(config, directory / "run", ["train.max_steps=0"])
    scores = run.score(method="without_network")["probability"].to_numpy()
    test = samples[samples.test]
    aucs = [roc_auc_score(test.bad, values) for values in (scores[test.index], -test.balance)]
    names = [field.name for field in run.schema[0].declared_fields[1:]]
    return [format_name, ", ".join(names), *(f"{auc:.3f}" for auc in aucs)]


def measure_speed(message_count: int, directory: Path) -> list[list[str]]:
    """Return a table row with the seconds to prepare a store, for each value of `numbers`."""
    messages, _ = generate_tables("Ghana", message_count // _MESSAGES_PER_USER)
    path = directory / "messages.parquet"
    messages.to_parquet(path)
    rows = []
    for numbers in (False, True):
        config = load_config({"sources": create_sources(str(path), numbers)})
        (directory / str(numbers)).mkdir()
        start_time = time.perf_counter()
        prepare_training_store(config, directory / str(numbers) / "store")
        rows.append([str(numbers).lower(), f"{time.perf_counter() - start_time:.1f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=["accuracy", "speed"])
    parser.add_argument("--users", type=int, default=3000)
    parser.add_argument("--messages", type=int, default=1_000_000)
    arguments = parser.parse_args()
    if arguments.measurement == "speed":
        with tempfile.TemporaryDirectory() as directory:
            print(format_table(["`numbers`", "seconds"], measure_speed(arguments.messages, Path(directory))))
        return
    rows = []
    for format_name in _FORMATS:
        with tempfile.TemporaryDirectory() as directory:
            rows.append(measure_accuracy(format_name, arguments.users, Path(directory)))
    print(format_table(["format", "amounts found", "AUC", "AUC of the true balance"], rows))


if __name__ == "__main__":
    main()
