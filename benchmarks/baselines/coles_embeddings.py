"""CoLES embeddings of an outcome dataset, with inputs and slice lengths adapted to its histories."""

import time

import numpy as np
import pandas as pd
import torch

from autorisk.utils.devices import select_precision
from benchmarks.baselines.histories import Histories
from benchmarks.coles import RESERVED_TOKEN_COUNT, Coles, Record, Setting

MAX_EVENTS = 1000
MIN_VALUE_COUNT = 5  # Rarer values share one token.
_BUCKET_EDGES = np.linspace(-1.2, 1.2, 7)  # Of a scaled amount.


def compute_coles_embeddings(histories: Histories, cpu_seconds: float) -> np.ndarray:
    """Pretrain CoLES without labels for `cpu_seconds`, and return the samples' embeddings."""
    encoder = RecordEncoder(histories)
    training_records = [
        record | {"event_time": torch.arange(len(record["gap"]))}
        for record in encoder.encode_histories(histories.pretraining_cutoffs)
        if len(record["gap"]) > 1
    ]
    # With the package's default slices of 25 to 200 events, every slice of a short history would be all of it.
    median_length = np.median([len(record["gap"]) for record in training_records])
    setting = Setting(
        bf16=select_precision(torch.device("cpu")) == "bf16",
        min_slice_length=int(np.clip(median_length / 3, 2, 25)),
        max_slice_length=int(np.clip(median_length, 4, 200)),
    )
    model = Coles(encoder.vocabulary_sizes, dict.fromkeys(encoder.numeric_inputs, "identity"), setting)
    model.train(training_records, cpu_seconds, clock=time.process_time)
    return model.embed(encoder.encode_histories(histories.samples), bf16=setting.bf16)


class RecordEncoder:
    """Encodes events for CoLES, with vocabularies and scales fitted on the events that pretraining may read.

    An event has its categories, its gap, its age, and each amount scaled both globally and within the event's type.
    The bucket of the first amount, crossed with the type, is one more category: its meaning may depend on the type.
    """

    def __init__(self, histories: Histories) -> None:
        self._histories = histories
        events = histories.events
        cutoffs = histories.pretraining_cutoffs.set_index("user").as_of
        ages = (events.user.map(cutoffs) - events["at"]) / pd.Timedelta(days=1)
        is_visible = ages > 0
        type_codes = events[histories.type_field].cat.codes

        categories = {f"c_{name}": events[name].cat.codes for name in histories.categories}
        numbers = {}
        for name in histories.amounts:
            numbers[f"global_{name}"] = _scale_robustly(events[name], is_visible, np.zeros(len(events), int))
            numbers[f"typed_{name}"] = _scale_robustly(events[name], is_visible, type_codes.to_numpy())
        if histories.amounts:
            buckets = np.digitize(numbers[f"typed_{histories.amounts[0]}"], _BUCKET_EDGES)
            categories["bucket"] = type_codes.astype(int) * (len(_BUCKET_EDGES) + 1) + buckets

        gaps = events.gap.fillna(0)
        self._median_gap = gaps[is_visible & (gaps > 0)].median()
        self._median_age = ages[is_visible].median()
        log_gaps = np.log1p(gaps / self._median_gap)
        numbers["gap"] = (log_gaps - log_gaps[is_visible].mean()) / log_gaps[is_visible].std()

        self._columns = {name: torch.tensor(_tokenize(values, is_visible)) for name, values in categories.items()}
        self.vocabulary_sizes = {name: int(tokens.max()) + 1 for name, tokens in self._columns.items()}
        self._columns |= {name: torch.tensor(values.to_numpy(np.float32)) for name, values in numbers.items()}
        self.numeric_inputs = [*numbers, "age", "log_age"]

    def encode_histories(self, keys: pd.DataFrame) -> list[Record]:
        """Return the last `MAX_EVENTS` events of each row's `user` before its `as_of`."""
        times = self._histories.events["at"].to_numpy()
        starts, ends = self._histories.find_visible_ranges(keys)
        records = []
        for start, end, as_of in zip(starts, ends, keys.as_of.to_numpy(), strict=True):
            rows = slice(max(start, end - MAX_EVENTS), end)
            ages = torch.from_numpy((as_of - times[rows]) / np.timedelta64(1, "D")).float()
            record = {name: values[rows] for name, values in self._columns.items()}
            record["age"] = ages / self._median_age - 1
            record["log_age"] = torch.log((ages + self._median_gap) / self._median_age) / 2
            records.append(record)
        return records


def _scale_robustly(values: pd.Series, fit_mask: pd.Series, groups: np.ndarray) -> pd.Series:
    """Subtract each group's median, divide by its mean absolute deviation, and compress the tails with asinh."""
    centered = values - values.where(fit_mask).groupby(groups).transform("median")
    deviation = centered.abs().where(fit_mask).groupby(groups).transform("mean")
    return np.arcsinh(centered / deviation.where(deviation > 0, 1)).fillna(0)


def _tokenize(values: pd.Series, fit_mask: pd.Series) -> np.ndarray:
    """Number the frequent values from 2. Token 1 stands for all other values, and 0 for padding."""
    counts = values[fit_mask].value_counts()
    return counts.index[counts >= MIN_VALUE_COUNT].get_indexer(values) + RESERVED_TOKEN_COUNT
