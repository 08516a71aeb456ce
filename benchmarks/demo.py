"""Write the samples of `make demo`: a row for each household and month, with its label and RFM features."""

import argparse
from pathlib import Path

import pandas as pd

OBSERVATION_DATES = pd.date_range("2017-04-01", "2017-12-01", freq="MS")
OOT_START = "2017-09-01"  # `split.oot_from` of configs/demo.yaml
HORIZON_MONTHS = 2
FEATURE_WINDOW_MONTHS = (1, 2, 3)


def build_samples(purchases: pd.DataFrame, as_of: pd.Timestamp) -> pd.DataFrame:
    """Return a row for each household with positive spend in the two months before `as_of`.

    The features are recency, frequency and spend. The label `halves` is 1 if the household spends less than half as
    much in the next two months, which includes churn. It is missing if the data ends before the outcome window does.
    """
    timestamps = purchases.transaction_timestamp

    def aggregate_window(start_month: int, end_month: int) -> pd.DataFrame:
        start = as_of + pd.DateOffset(months=start_month)
        end = as_of + pd.DateOffset(months=end_month)
        by_household = purchases[timestamps.between(start, end, inclusive="left")].groupby("household_id")
        return by_household.agg(visits=("basket_id", "nunique"), spend=("sales_value", "sum"))

    past_spend = aggregate_window(-HORIZON_MONTHS, 0).spend.loc[lambda spend: spend > 0]
    households = past_spend.index
    last_visit = purchases[timestamps < as_of].groupby("household_id").transaction_timestamp.max()[households]
    samples = pd.DataFrame({"as_of": as_of, "days_since_visit": (as_of - last_visit).dt.days})
    for month_count in FEATURE_WINDOW_MONTHS:
        features = aggregate_window(-month_count, 0).reindex(households, fill_value=0)
        samples = samples.join(features.round(2).add_suffix(f"_{month_count}mo"))
    future_spend = aggregate_window(0, HORIZON_MONTHS).spend.reindex(households, fill_value=0)
    labels = (future_spend < past_spend / 2).astype(int)
    is_mature = as_of + pd.DateOffset(months=HORIZON_MONTHS) <= timestamps.max()
    return samples.assign(halves=labels if is_mature else None).reset_index()


def write_samples(transactions_path: Path, output_directory: Path) -> None:
    """Write samples.csv for training, latest.csv for scoring, and recent.csv (out of time) for monitoring."""
    purchases = pd.read_parquet(
        transactions_path, columns=["household_id", "basket_id", "transaction_timestamp", "sales_value"]
    )
    samples = pd.concat([build_samples(purchases, as_of) for as_of in OBSERVATION_DATES])
    is_latest = samples.as_of == OBSERVATION_DATES[-1]
    output_directory.mkdir(parents=True, exist_ok=True)
    samples[~is_latest].to_csv(output_directory / "samples.csv", index=False)
    samples[is_latest].to_csv(output_directory / "latest.csv", index=False)
    samples[samples.as_of >= OOT_START].to_csv(output_directory / "recent.csv", index=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transactions_path", type=Path, help="Complete Journey's transactions.parquet")
    parser.add_argument("output_directory", type=Path, help="receives samples.csv, recent.csv and latest.csv")
    write_samples(**vars(parser.parse_args()))
