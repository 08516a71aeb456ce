"""The main baseline: LightGBM on the aggregates that an experienced modeller writes by hand."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedKFold

from benchmarks.baselines.estimators import FOLD_COUNT, predict_lightgbm
from benchmarks.datasets import Dataset

type Columns = Iterator[pd.DataFrame | pd.Series]  # Indexed by sample. A sample without matching events is absent.

# A modeller knows the time scales of the problem, so this baseline is given them.
WINDOW_DAYS = {
    "taiwan": [32, 93],
    "paygo": [32, 93, 186],
    "bpic2012": [0.05, 1, 3],
    "stepik": [0.01, 0.5, 3],
    "physionet2012": [0.1, 0.35, 0.75],
    "spend_halves": [7, 28, 56],
    "jd_logins": [0.01, 1, 14],
    "amazon_books": [30, 91, 365],
}
CATEGORY_OVERRIDES = {"spend_halves": ["department", "product_category", "brand"]}
LAG_COUNT = 6
MAX_VALUES_PER_CATEGORY = 50


def compute_dataset_features(dataset: Dataset) -> np.ndarray:
    """Return `compute_features` for all samples of an outcome dataset."""
    categories = CATEGORY_OVERRIDES.get(dataset.name, dataset.list_fields("category"))
    amounts = dataset.list_fields("amount")
    return compute_features(dataset.events, dataset.samples, categories, amounts, WINDOW_DAYS[dataset.name])


def compute_features(
    events: pd.DataFrame,
    samples: pd.DataFrame,
    categories: list[str],
    amounts: list[str],
    window_days: Sequence[float],
) -> np.ndarray:
    """Return a [sample_count, width] matrix, computed from the events before each sample's `as_of`.

    Args:
        events: Has `user`, `at` and the fields.
        samples: Has `user` and `as_of`.
        categories: The categorical fields. The first is the event type.
        amounts: The numeric fields. The first is aggregated by event type too.
        window_days: The time windows. One of twice the longest is added.
    """
    history = _join_histories(events[["user", "at", *categories, *amounts]], samples)
    longest_window = max(window_days)
    columns = [
        *_aggregate_history(history, categories, amounts),
        *_aggregate_windows(history, amounts, [*window_days, 2 * longest_window]),
        *_select_lags(history, categories[0], amounts),
        *_aggregate_by_value(history, categories[0], amounts[:1], longest_window),
    ]
    for category in categories[1:]:
        columns.extend(_aggregate_by_value(history, category, [], longest_window))
    return pd.concat(columns, axis=1).reindex(range(len(samples))).to_numpy(np.float32, na_value=np.nan)


def predict_test_logits(dataset: Dataset, features: np.ndarray, labeled_indices: np.ndarray) -> np.ndarray:
    """Return the mean test logits of LightGBM models, each stopped early on one fold of `labeled_indices`."""
    splitter = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0)
    folds = splitter.split(labeled_indices, dataset.labels[labeled_indices])
    splits = [(labeled_indices[fit], labeled_indices[validation]) for fit, validation in folds]
    return predict_lightgbm(dataset, features, splits)


def _join_histories(events: pd.DataFrame, samples: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each sample and visible event, oldest first, with the event's `age` in days."""
    keys = samples[["user", "as_of"]].reset_index(drop=True).reset_index(names="sample")
    history = events.sort_values("at", kind="stable").merge(keys, on="user")
    history["age"] = (history.as_of - history["at"]) / pd.Timedelta(days=1)
    return history[history.age > 0].drop(columns=["user", "at", "as_of"])


def _aggregate_history(history: pd.DataFrame, categories: list[str], amounts: list[str]) -> Columns:
    """Yield statistics of the ages, distinct counts, statistics of the gaps, and statistics of each amount."""
    by_sample = history.groupby("sample")
    yield by_sample.age.agg(["size", "min", "max", "mean"])
    yield by_sample[categories].nunique()
    distinct_ages = history[["sample", "age"]].drop_duplicates()
    gaps = -distinct_ages.groupby("sample").age.diff()
    yield gaps.groupby(distinct_ages["sample"]).agg(["mean", "max", "std", "last"])
    for amount in amounts:
        yield by_sample[amount].agg(["sum", "mean", "std", "min", "max", "median", "first", "last"])


def _aggregate_windows(history: pd.DataFrame, amounts: list[str], window_days: list[float]) -> Columns:
    """Yield each window's event and timestamp counts, and each amount's sum, mean and share of the total."""
    totals = history.groupby("sample")[amounts].sum().abs()
    for days in window_days:
        window = history[history.age <= days].groupby("sample")
        yield window.age.agg(["size", "nunique"])
        for amount in amounts:
            yield window[amount].agg(["sum", "mean"]).assign(share=window[amount].sum() / (totals[amount] + 1))


def _select_lags(history: pd.DataFrame, type_field: str, amounts: list[str]) -> Columns:
    """Yield the age, the amounts and the type of each of the last `LAG_COUNT` events."""
    values = history[["sample", "age", *amounts]].assign(type_code=pd.Categorical(history[type_field]).codes)
    by_sample = values.groupby("sample")
    for lag in range(1, LAG_COUNT + 1):
        yield by_sample.nth(-lag).set_index("sample")


def _aggregate_by_value(history: pd.DataFrame, category: str, amounts: list[str], window_days: float) -> Columns:
    """Yield the count, the recency and statistics of the amounts for each frequent value of `category`."""
    frequent_values = history[category].value_counts().head(MAX_VALUES_PER_CATEGORY).index
    events = history[history[category].isin(frequent_values)]
    by_value = events.groupby(["sample", category], observed=True)
    yield by_value.age.agg(["size", "min"]).unstack()
    for amount in amounts:
        yield by_value[amount].agg(["mean", "min", "max", "first", "last", "std"]).unstack()
        window = events[events.age <= window_days].groupby(["sample", category], observed=True)
        yield window[amount].mean().unstack()
