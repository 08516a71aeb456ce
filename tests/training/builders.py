"""A dataset whose label depends only on the order of events, and helpers that edit its files."""

import numpy as np
import pandas as pd

from tests.fixtures.builders import make_source_config

UNSAFE_TARGET_NAME = "../../size/级别"  # Not a valid file name.
UNTRAINED_OVERRIDES = [
    "model.hidden=16",
    "model.blocks=1",
    "train.max_steps=0",
    "train.precision=fp32",
    "train.tune_minutes=0",
]
USER_COUNT = 500


def make_order_config(directory, has_split=True):
    """Write the tables and return their config. `late` is whether "b" or "c" follows "a"; the other target is noise."""
    rng = np.random.default_rng(0)
    is_late = rng.integers(2, size=USER_COUNT)
    values = [np.roll(list("abc" * 4 if label else "acb" * 4), rng.integers(3)) for label in is_late]
    shape = (USER_COUNT, 12)
    values = np.where(rng.random(shape) < 0.3, rng.choice(list("abcdefghijklmnop"), shape), values)
    user_ids = np.arange(USER_COUNT)
    pd.DataFrame({"user": np.repeat(user_ids, 12), "kind": values.ravel()}).to_csv(directory / "events.csv")
    samples = {
        "user": user_ids,
        "late": is_late,
        "size": rng.choice(list("sml"), USER_COUNT),
        "test": user_ids % 4 == 0,
    }
    pd.DataFrame(samples).to_csv(directory / "samples.csv", index=False)
    targets = ["late", {"name": UNSAFE_TARGET_NAME, "column": "size"}]
    return {
        **make_source_config(str(directory / "events.csv")),
        "samples": {"path": str(directory / "samples.csv"), "user": "user", "targets": targets},
        "split": {"column": "test"} if has_split else None,
    }


def edit_csv(path, transform):
    transform(pd.read_csv(path)).to_csv(path, index=False)


def flip_labels(run, row_mask):
    """Change both labels of the rows of `row_mask` in the samples file beside `run`."""
    next_size = {"s": "m", "m": "l", "l": "s"}

    def transform(table):
        return table.assign(late=table.late ^ row_mask, size=table["size"].mask(row_mask, table["size"].map(next_size)))

    edit_csv(run.path.parent / "samples.csv", transform)
