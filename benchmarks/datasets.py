"""The public datasets, as tables in memory with common column names. docs/datasets.md describes them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from autorisk.config import load_config
from benchmarks.download import download_dataset

SMALL_OUTCOME_DATASETS = ("taiwan", "paygo", "bpic2012", "stepik", "physionet2012", "spend_halves")
LARGE_OUTCOME_DATASETS = ("jd_logins", "amazon_books")
OUTCOME_DATASETS = SMALL_OUTCOME_DATASETS + LARGE_OUTCOME_DATASETS
TEST_FRACTION = 0.3
_PURCHASE_AMOUNTS = ["sales_value", "quantity", "retail_disc"]


@dataclass
class Dataset:
    """A main event source, named `events`, and its samples.

    Attributes:
        name: A key of `LOADERS`.
        events: Has the columns `user`, `at` unless the events have no time, and the fields.
        fields: The kind of each field.
        samples: Has the columns `user` and `test`, and `as_of` and `bad` if the dataset is labeled.
        oot_start: The start of the out-of-time sample. If None, the split is by the column `test`.
        horizon: The outcome window of `bad`, if declared.
        features: Columns of `samples` that are inputs of the scorer.
        extra_sources: Further entries of the config's `sources`.
    """

    name: str
    events: pd.DataFrame
    fields: dict[str, str]
    samples: pd.DataFrame
    oot_start: str | None = None
    horizon: str | None = None
    features: list[str] = field(default_factory=list)
    extra_sources: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def source(self) -> dict[str, Any]:
        """The config of the main source."""
        time_column = "at" if "at" in self.events else None
        return {"path": self.events, "user": "user", "time": time_column, "fields": self.fields}

    @property
    def is_labeled(self) -> bool:
        """Whether the samples have an observation date and a label."""
        return "bad" in self.samples

    @property
    def labels(self) -> np.ndarray:
        """1 for a bad sample and 0 for a good one, shape [sample_count]."""
        return self.samples.bad.to_numpy(np.int64)

    @property
    def test_mask(self) -> np.ndarray:
        """Whether each sample is held out, shape [sample_count]."""
        return self.samples.test.to_numpy(bool)

    def list_fields(self, kind: str) -> list[str]:
        """Return the names of the fields of one kind."""
        return [name for name, field_kind in self.fields.items() if field_kind == kind]

    def draw_labeled_indices(self, label_count: int | None, seed: int) -> np.ndarray:
        """Return the indices of `label_count` random training samples, or of all if it is None."""
        indices = np.flatnonzero(~self.test_mask)
        if label_count is None:
            return indices
        return np.random.default_rng(seed).choice(indices, label_count, replace=False)

    def build_config(self, labeled_indices: np.ndarray | None = None) -> dict[str, Any]:
        """Return an autorisk config. If `labeled_indices` is given, all other training samples lose their label."""
        samples = self.samples
        if labeled_indices is not None:
            has_label = self.test_mask | np.isin(np.arange(len(samples)), labeled_indices)
            samples = samples.assign(bad=samples.bad.astype(float).where(has_label))
        samples_config = {"path": samples, "user": "user", "features": self.features}
        if self.is_labeled:
            samples_config |= {"as_of": "as_of", "targets": [{"name": "bad", "horizon": self.horizon}]}
        return {
            "sources": {"events": self.source, **self.extra_sources},
            "samples": samples_config,
            "split": {"oot_from": self.oot_start} if self.oot_start else {"column": "test"},
        }

    def build_sources(self, events: pd.DataFrame) -> dict[str, Any]:
        """Return the `sources` argument of `Run.score`, with `events` in place of the main source's."""
        return {"events": events} | {name: source["path"] for name, source in self.extra_sources.items()}


def _load_converted(name: str, data_directory: Path) -> Dataset:
    directory = data_directory / "outcomes" / name
    source = load_config(directory / "config.yaml").sources["events"]
    fields = {field_name: spec.kind for field_name, spec in source.fields.items()}
    events = pd.read_parquet(directory / "events.parquet")
    return Dataset(name, events, fields, pd.read_parquet(directory / "samples.parquet"))


def _load_berka(name: str, data_directory: Path) -> Dataset:
    renames = {"account_id": "user", "date": "at", "granted": "as_of", "default": "bad"}
    events = pd.read_csv(data_directory / "berka/transactions.csv", parse_dates=["date"]).rename(columns=renames)
    loans = pd.read_csv(data_directory / "berka/loans.csv", parse_dates=["granted"]).rename(columns=renames)
    fields = _build_fields(["type", "operation", "k_symbol"], ["amount", "balance"])
    oot_start = "1997-01-01"
    samples = loans.assign(test=loans.as_of >= oot_start)
    return Dataset(name, events, fields, samples, oot_start, features=["amount", "duration", "payments"])


def _load_spend_halves(name: str, data_directory: Path) -> Dataset:
    """Label a household bad if it spends under half as much in the next eight weeks as in the last eight."""
    fields = _build_fields(["product_type", "product_category", "department", "brand"], _PURCHASE_AMOUNTS)
    events = _read_purchases(download_dataset("complete_journey", data_directory), list(fields))
    window = pd.Timedelta(weeks=8)

    def sum_spend(start: pd.Timestamp) -> pd.Series:
        return events[events["at"].between(start, start + window, inclusive="left")].groupby("user").sales_value.sum()

    cohorts = []
    for as_of in pd.to_datetime(["2017-03-29", "2017-05-24", "2017-07-19", "2017-09-13", "2017-10-11"]):
        past_spend = sum_spend(as_of - window).loc[lambda spend: spend > 0]
        future_spend = sum_spend(as_of).reindex(past_spend.index, fill_value=0)
        cohorts.append(pd.DataFrame({"as_of": as_of, "bad": (future_spend < past_spend / 2).astype(int)}))
    samples = pd.concat(cohorts).reset_index()
    oot_start = "2017-09-13"
    return Dataset(name, events, fields, samples.assign(test=samples.as_of >= oot_start), oot_start, horizon="8w")


def _load_complete_journey(name: str, data_directory: Path) -> Dataset:
    """Label a household that bought in the last 90 days bad if it buys nothing in the next four weeks."""
    directory = download_dataset("complete_journey", data_directory)
    fields = _build_fields(["department", "product_category", "brand"], _PURCHASE_AMOUNTS)
    events = _read_purchases(directory, list(fields))
    cohorts = []
    for as_of in pd.date_range("2017-03-01", "2017-11-01", freq="MS") + pd.Timedelta(days=24):
        day_offsets = (events["at"] - as_of).dt.days
        active_users = pd.Series(events.user[day_offsets.between(-90, -1)].unique())
        has_churned = ~active_users.isin(events.user[day_offsets.between(0, 27)])
        cohorts.append(pd.DataFrame({"user": active_users, "as_of": as_of, "bad": has_churned}))
    samples = pd.concat(cohorts, ignore_index=True)
    redemptions = {
        "path": pd.read_parquet(directory / "coupon_redemptions.parquet"),
        "user": "household_id",
        "time": "redemption_date",
        "fields": _build_fields(["coupon_upc", "campaign_id"], []),
    }
    oot_start = "2017-07-01"
    samples["test"] = samples.as_of >= oot_start
    return Dataset(name, events, fields, samples, oot_start, extra_sources={"redemptions": redemptions})


def _load_copenhagen(name: str, data_directory: Path) -> Dataset:
    calls = pd.read_csv(data_directory / "copenhagen/calls.csv").rename(columns={"caller": "user", "timestamp": "at"})
    return _build_unlabeled(name, calls, _build_fields(["callee"], ["duration"]))


def _load_nus_sms(name: str, data_directory: Path) -> Dataset:
    messages = pd.read_parquet(data_directory / "nus_sms/messages.parquet").rename(columns={"sender": "user"})
    return _build_unlabeled(name, messages, {"text": "text"})


def _load_steam(name: str, data_directory: Path) -> Dataset:
    libraries = pd.read_parquet(data_directory / "steam/libraries.parquet").rename(columns={"user_id": "user"})
    return _build_unlabeled(name, libraries.explode("app_name"), {"app_name": "category"})


def _read_purchases(directory: Path, field_names: list[str]) -> pd.DataFrame:
    products = pd.read_parquet(directory / "products.parquet")
    purchases = pd.read_parquet(directory / "transactions.parquet").merge(products, how="left", on="product_id")
    purchases = purchases.rename(columns={"household_id": "user", "transaction_timestamp": "at"})
    return purchases[["user", "at", *field_names]]


def _build_fields(categories: list[str], amounts: list[str]) -> dict[str, str]:
    return dict.fromkeys(categories, "category") | dict.fromkeys(amounts, "amount")


def _build_unlabeled(name: str, events: pd.DataFrame, fields: dict[str, str]) -> Dataset:
    samples = pd.DataFrame({"user": events.user.unique()})
    samples["test"] = np.random.default_rng(0).random(len(samples)) < TEST_FRACTION
    return Dataset(name, events, fields, samples)


LOADERS: dict[str, Callable[[str, Path], Dataset]] = dict.fromkeys(OUTCOME_DATASETS, _load_converted) | {
    "spend_halves": _load_spend_halves,
    "berka": _load_berka,
    "complete_journey": _load_complete_journey,
    "copenhagen": _load_copenhagen,
    "nus_sms": _load_nus_sms,
    "steam": _load_steam,
}


def load_dataset(name: str, data_directory: Path) -> Dataset:
    """Read the dataset `name` from `data_directory`. Complete Journey is downloaded there if it is absent."""
    return LOADERS[name](name, data_directory)
