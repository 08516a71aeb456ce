"""The false alerts of `autorisk monitor` on real data, and its detection delay for injected faults."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import autorisk
from autorisk.drift.sampling import WeightedSample
from autorisk.monitoring.backtest import RateCusumTest
from benchmarks.arguments import create_parser
from benchmarks.datasets import Dataset, load_dataset
from benchmarks.input_checks import METHOD, UNTRAINED_OVERRIDES
from benchmarks.tables import format_columns

type Alert = tuple[str, pd.Period]  # The characteristic and the month.

MONITORED_MONTH_COUNT = 3  # Also the delay that is recorded for an undetected fault.
NEW_CATEGORY_RATE = 0.2
LABEL_FLIP_RATE = 0.3
LABEL_DRAW_COUNT = 25
SIMULATED_MONTH_COUNT = 4800
ONSET_MONTHS = {
    "berka": pd.period_range("1997-01", "1998-10", freq="M"),
    "complete_journey": pd.period_range("2017-07", "2017-11", freq="M"),
}


class Cohort(NamedTuple):
    """The labels and predicted PDs of one month's samples."""

    labels: np.ndarray
    probabilities: np.ndarray


def find_alerts(rows: list[dict[str, Any]]) -> set[Alert]:
    """Return the alerts among the rows of monitor.json."""
    return {(row["subject"], pd.Period(row["period"])) for row in rows if row["status"] == "alert"}


def iter_feed_faults(dataset: Dataset, onset: pd.Timestamp) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Yield each fault's name, the characteristic that should alert, and the events with that fault from `onset`."""
    events = dataset.events
    is_affected = events["at"] >= onset
    amount = dataset.list_fields("amount")[0]
    for name, factor in {"amounts in cents": 100, "an empty column": np.nan}.items():
        yield name, f"events.{amount}", events.assign(**{amount: events[amount] * np.where(is_affected, factor, 1)})
    yield "a stale feed", "events.(events)", events[~is_affected]
    category = dataset.list_fields("category")[0]
    is_recoded = is_affected & (np.random.default_rng(onset.toordinal()).random(len(events)) < NEW_CATEGORY_RATE)
    recoded_events = events.assign(**{category: events[category].astype("string").mask(is_recoded, "new code")})
    yield f"a new category in {NEW_CATEGORY_RATE:.0%} of events", f"events.{category}", recoded_events


def measure_feed_delays(
    dataset: Dataset, run: autorisk.Run, onsets: pd.PeriodIndex, existing_alerts: set[Alert]
) -> dict[str, list[int]]:
    """Return, by fault, the months from each onset to the first alert that is not among `existing_alerts`."""
    sample_months = dataset.samples.as_of.dt.to_period("M")
    delays = defaultdict(list)
    for onset in onsets:
        samples = dataset.samples[sample_months.between(onset, onset + MONITORED_MONTH_COUNT - 1)].drop(columns="bad")
        for name, expected_subject, events in iter_feed_faults(dataset, onset.start_time):
            result = autorisk.monitor(run, sources=dataset.build_sources(events), samples=samples, method=METHOD)
            new_alerts = find_alerts(result.rows) - existing_alerts
            alert_delays = [(month - onset).n for subject, month in new_alerts if subject == expected_subject]
            delays[name].append(min(alert_delays, default=MONITORED_MONTH_COUNT))
    return delays


def run_rate_test(cohorts: list[Cohort]) -> list[bool]:
    """Return whether the monitor's test of the bad rate alerts in each of the consecutive months."""
    test = RateCusumTest()
    alerts = []
    for labels, probabilities in cohorts:
        sample = WeightedSample(np.ones(len(labels)), np.arange(len(labels)), np.zeros(len(labels)))
        finding, _ = test.update(labels, probabilities, sample)
        alerts.append(finding.status == "alert")
    return alerts


def measure_rate_delays(cohorts: dict[pd.Period, Cohort], onsets: list[pd.Period]) -> list[int]:
    """Return the detection delay of each random draw in which goods turn bad from an onset."""
    rng = np.random.default_rng(0)
    delays = []
    for onset in onsets:
        earlier = [cohort for month, cohort in cohorts.items() if month < onset]
        later = [cohort for month, cohort in cohorts.items() if onset <= month < onset + MONITORED_MONTH_COUNT]
        for _ in range(LABEL_DRAW_COUNT):
            shifted = [
                Cohort(labels | (rng.random(len(labels)) < LABEL_FLIP_RATE), probabilities)
                for labels, probabilities in later
            ]
            alerts = run_rate_test(earlier + shifted)[len(earlier) :]
            delays.append(alerts.index(True) if any(alerts) else MONITORED_MONTH_COUNT)
    return delays


def simulate_calibrated_months(cohorts: list[Cohort]) -> list[bool]:
    """Return whether each month alerts when its labels are drawn from the predicted PDs."""
    rng = np.random.default_rng(0)
    alerts = []
    for _ in range(SIMULATED_MONTH_COUNT // len(cohorts)):
        alerts += run_rate_test([cohort._replace(labels=rng.binomial(1, cohort.probabilities)) for cohort in cohorts])
    return alerts


def format_detection_rates(delays: list[int]) -> str:
    """Return the cumulative share of faults that are detected by each month."""
    return " / ".join(f"{np.mean(np.array(delays) <= delay):.0%}" for delay in range(MONITORED_MONTH_COUNT))


def measure_dataset(dataset: Dataset, run: autorisk.Run, onsets: pd.PeriodIndex) -> dict[str, str]:
    """Return a column of the table."""
    samples = dataset.samples[dataset.test_mask]
    rows = autorisk.monitor(run, samples=samples, method=METHOD).rows
    status_counts = Counter(row["status"] for row in rows)
    existing_alerts = find_alerts(rows)
    feed_delays = measure_feed_delays(dataset, run, onsets, existing_alerts)

    samples = samples.assign(probability=run.score(samples=samples, method=METHOD)["probability"].to_numpy())
    cohorts = {
        month: Cohort(group.bad.to_numpy(int), group.probability.to_numpy())
        for month, group in samples.groupby(samples.as_of.dt.to_period("M"))
    }
    rate_onsets = [onset for onset in onsets if ("score", onset) not in existing_alerts]
    false_alerts = simulate_calibrated_months(list(cohorts.values()))
    return {
        "samples a month": f"{len(samples) / len(cohorts):,.0f}",
        "unmodified data": f"{status_counts['alert']} `alert`, {status_counts['watch']} `watch` in {len(rows)} rows",
        "onsets: feed, bad rate": f"{len(onsets)}, {len(rate_onsets)}",
        **{name: format_detection_rates(delays) for name, delays in feed_delays.items()},
        f"{LABEL_FLIP_RATE:.0%} of goods turn bad": format_detection_rates(measure_rate_delays(cohorts, rate_onsets)),
        "false alerts on calibrated outcomes": f"{sum(false_alerts)} in {len(false_alerts):,} months",
    }


def main() -> None:
    """Print the table."""
    parser = create_parser(__doc__, ONSET_MONTHS)
    parser.add_argument("--onsets", type=int, help="inject faults in only this many months")
    arguments = parser.parse_args()
    columns = {}
    for name in arguments.datasets:
        dataset = load_dataset(name, arguments.data)
        with tempfile.TemporaryDirectory() as directory:
            run = autorisk.train(dataset.build_config(), Path(directory, "run"), UNTRAINED_OVERRIDES)
            columns[name] = measure_dataset(dataset, run, ONSET_MONTHS[name][: arguments.onsets])
    print(format_columns("detected by month 1 / 2 / 3", columns))


if __name__ == "__main__":
    main()
