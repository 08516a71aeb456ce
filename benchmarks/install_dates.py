"""How much of the signal in recent app installs a scorer recovers from a snapshot with install dates.

The data is generated: risk depends only on the number of lending apps installed within a window before the application.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import autorisk

USER_COUNT = 8000
APP_COUNT = 600
CATEGORY_COUNT = 15  # Category 0 is lending.
WINDOW_DAYS = (30, 45, 75)  # The aggregates have no window of 75 days.


def generate_tables(seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return one snapshot for each user, and loans with the columns `count_N` and `bad_N` for each window of N days."""
    rng = np.random.default_rng(seed)
    as_of = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300 * 86_400, size=USER_COUNT), "s")
    is_lending = np.arange(APP_COUNT) % CATEGORY_COUNT == 0
    user_indices, app_indices = (rng.random((USER_COUNT, APP_COUNT)) < np.where(is_lending, 0.12, 0.04)).nonzero()
    age_days = 0.01 + rng.exponential(120, len(user_indices))
    apps = pd.DataFrame(
        {
            "user": user_indices,
            "collected_at": as_of[user_indices] - pd.Timedelta(minutes=5),
            "app": [f"app{index}" for index in app_indices],
            "category": [f"category {chr(ord('a') + index % CATEGORY_COUNT)}" for index in app_indices],
            "installed_at": (as_of[user_indices] - pd.to_timedelta(age_days, "D")).floor("s"),
        }
    )
    loans = pd.DataFrame({"user": np.arange(USER_COUNT), "as_of": as_of, "test": rng.random(USER_COUNT) < 0.4})
    for days in WINDOW_DAYS:
        counts = np.bincount(user_indices[is_lending[app_indices] & (age_days <= days)], minlength=USER_COUNT)
        loans[f"count_{days}"] = counts
        loans[f"bad_{days}"] = rng.random(USER_COUNT) < expit(-1.8 + 0.7 * (counts - counts.mean()))
    return apps, loans


def main() -> None:
    """Print the test AUC of the true count and of the ensemble without the network."""
    apps, loans = generate_tables(seed=0)
    fields = {"app": "category", "category": "category", "installed_at": "time"}
    source = {"path": apps, "user": "user", "time": "collected_at", "snapshot": True, "ordered": False}
    config = {
        "sources": {"apps": source | {"fields": fields}},
        "samples": {
            "path": loans,
            "user": "user",
            "as_of": "as_of",
            "targets": [f"bad_{days}" for days in WINDOW_DAYS],
        },
        "split": {"column": "test"},
        "train": {"max_steps": 1, "tune_minutes": 0},
    }
    test_loans = loans[loans.test]
    print("| true window | AUC of the true count | AUC of `without_network` |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        run = autorisk.train(config, Path(directory, "run"))
        for days in WINDOW_DAYS:
            target = f"bad_{days}"
            probabilities = run.score(target, method="without_network")["probability"].to_numpy()
            true_auc = roc_auc_score(test_loans[target], test_loans[f"count_{days}"])
            auc = roc_auc_score(test_loans[target], probabilities[loans.test])
            print(f"| {days} days | {true_auc:.3f} | {auc:.3f} |")


if __name__ == "__main__":
    main()
