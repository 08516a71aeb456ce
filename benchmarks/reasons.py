"""Faithfulness of the reason codes: whether the first reason names the field that matters most to the score.

The ground truth is an intervention on the data. One field at a time is replaced with the values of good applicants
(the donors), and the field's effect is the mean decrease in log odds.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logit

import autorisk
from benchmarks.arguments import create_parser
from benchmarks.datasets import Dataset, load_dataset
from benchmarks.tables import format_columns

DATASETS = ("taiwan", "berka", "paygo", "stepik")  # Each has one sample for each user.
REASON_COUNT = 3
MAX_SAMPLES = 200
DONOR_COUNT = 24  # With fewer, the ground truth is itself mostly noise.


class FieldReplacer:
    """Builds histories in which one column comes from another user."""

    def __init__(self, dataset: Dataset) -> None:
        self.observation_dates = dataset.samples.set_index("user").as_of
        events = dataset.events[dataset.events["at"] < dataset.events.user.map(self.observation_dates)]
        self.events = events.sort_values(["user", "at"], kind="stable", ignore_index=True)
        self._rows_by_user = self.events.groupby("user").indices

    def replace_column(self, column: str, users: np.ndarray, donors: np.ndarray) -> pd.DataFrame:
        """Return the history of each of `users` with its donor's `column`. The pair's index is the new user id.

        The histories are aligned at their last event, and the shorter one is repeated. The result has the user's
        length, except that replacing `at` gives the donor's length and the donor's event ages.
        """
        is_time = column == "at"
        lengths = [len(self._rows_by_user[user]) for user in (donors if is_time else users)]
        values = self._resize_histories(donors, lengths)[column].to_numpy()
        if is_time:
            shifts = self.observation_dates[users].to_numpy() - self.observation_dates[donors].to_numpy()
            values = values + shifts.repeat(lengths)
        pair_indices = np.arange(len(users)).repeat(lengths)
        return self._resize_histories(users, lengths).assign(**{column: values}, user=pair_indices)

    def _resize_histories(self, users: np.ndarray, lengths: list[int]) -> pd.DataFrame:
        pairs = zip(users, lengths, strict=True)
        rows = [np.resize(self._rows_by_user[user][::-1], length)[::-1] for user, length in pairs]
        return self.events.iloc[np.concatenate(rows)]


def compute_field_effects(dataset: Dataset, run: autorisk.Run, scores: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return the decrease in log odds by reason code, shape [DONOR_COUNT, len(scores)].

    The index of `scores` holds indices into the dataset's samples.
    """
    replacer = FieldReplacer(dataset)
    good_users = dataset.samples.user[~dataset.test_mask & (dataset.labels == 0)]
    users = np.tile(dataset.samples.user[scores.index], DONOR_COUNT)
    donors = np.random.default_rng(1).choice(good_users[good_users.isin(replacer.events.user)], len(users))
    samples = pd.DataFrame({"user": np.arange(len(users)), "as_of": replacer.observation_dates[users].to_numpy()})
    effects = {}
    for column in ["at", *dataset.fields]:
        sources = {"events": replacer.replace_column(column, users, donors)}
        probabilities = run.score(sources=sources, samples=samples, allow_drift=True)["probability"].to_numpy()
        new_logits = logit(probabilities).reshape(DONOR_COUNT, -1)
        effects[f"events.{column}"] = logit(scores.probability.to_numpy()) - new_logits
    return effects


def measure_faithfulness(dataset: Dataset, run: autorisk.Run) -> dict[str, str]:
    """Return a column of the table, measured on the riskiest fifth of the test samples."""
    scores = run.score(reasons=REASON_COUNT).to_pandas()[dataset.test_mask]
    scores = scores.nlargest(min(MAX_SAMPLES, len(scores) // 5), "probability")
    effects_by_donor = compute_field_effects(dataset, run, scores)

    def average_effects(donors: slice) -> pd.DataFrame:
        means = {code: effects[donors].mean(axis=0) for code, effects in effects_by_donor.items()}
        return pd.DataFrame(means, scores.index)

    effects = average_effects(slice(None))
    is_match = scores.reason_1_code == effects.idxmax(axis=1)
    even_top_fields, odd_top_fields = (average_effects(slice(start, None, 2)).idxmax(axis=1) for start in (0, 1))
    effects_by_rank = [
        [effects.at[index, code] for index, code in scores[f"reason_{rank}_code"].dropna().items()]
        for rank in range(1, REASON_COUNT + 1)
    ]
    effect_share = sum(effects_by_rank[0]) / effects.max(axis=1).sum()
    mean_effects = [f"{np.mean(values):.2f}" for values in effects_by_rank if values]
    return {
        "samples": str(len(scores)),
        "the first reason has the largest effect": f"{is_match.mean():.0%}",
        "two halves of the donors agree on the largest": f"{(even_top_fields == odd_top_fields).mean():.0%}",
        "effect of the first reason, relative to the largest": f"{effect_share:.0%}",
        "mean effect of reasons 1, 2 and 3": ", ".join(mean_effects),
    }


def main() -> None:
    """Print the table."""
    parser = create_parser(__doc__, DATASETS, DATASETS[:3])
    parser.add_argument("--steps", type=int, default=100, help="the number of pretraining steps")
    parser.add_argument("--finetune-steps", type=int, default=20, help="the number of steps for each fold")
    arguments = parser.parse_args()
    columns = {}
    for name in arguments.datasets:
        dataset = replace(load_dataset(name, arguments.data), features=[])  # Only event fields are replaced.
        with tempfile.TemporaryDirectory() as directory:
            run = autorisk.train(dataset.build_config(), Path(directory, "run"), [f"train.max_steps={arguments.steps}"])
            autorisk.finetune(run, max_steps=arguments.finetune_steps)
            columns[name] = measure_faithfulness(dataset, run)
    print(format_columns("", columns))


if __name__ == "__main__":
    main()
