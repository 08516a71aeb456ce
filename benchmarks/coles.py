"""The CoLES baseline from pytorch-lifestream, with that package's encoders, slicing, collation and loss."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from ptls.data_load.utils import collate_feature_dict
from ptls.frames.coles import ColesDataset, CoLESModule
from ptls.frames.coles.losses import SoftmaxLoss
from ptls.frames.coles.split_strategy import SampleSlices
from ptls.nn import RnnSeqEncoder, TrxEncoder

from autorisk.utils.devices import retain_freed_memory

type Record = dict[str, torch.Tensor]  # One history: an [events] tensor for each input.

HIDDEN_SIZE = 256
MAX_EVENTS = 4000
INFERENCE_EVENTS_PER_BATCH = 32_768
MIN_INFERENCE_BATCH_SIZE = 32
RESERVED_TOKEN_COUNT = 2  # Padding and a missing value.
SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class Setting:
    """The training hyperparameters. Slice lengths are in events, and `batch_size` is in users."""

    bf16: bool = True
    batch_size: int = 32
    min_slice_length: int = 25
    max_slice_length: int = 200
    slice_count: int = 5
    embedding_width: int = 16
    use_softmax_loss: bool = False  # Replaces the contrastive loss.
    learning_rate: float = 2e-3
    worker_count: int = 0  # Processes that slice and collate, for a GPU.


class Records:
    """A `Record` for each user, built with pandas because the package's own preprocessing fails to import.

    Attributes:
        sizes: The vocabulary size of each categorical input.
        scalers: The name of the package's scaler for each numeric input.
        by_user: Each user's whole history, by user id.
    """

    def __init__(self, source: dict[str, Any], events: pd.DataFrame) -> None:
        """Encode the `category` and `amount` fields of `source`, an entry of a config's `sources`."""
        user_column = source["user"]
        kinds = {name: spec if isinstance(spec, str) else spec["kind"] for name, spec in source["fields"].items()}
        events = events.sort_values([user_column, source["time"]], kind="stable")

        # The prefix is needed because the package rejects an input named `type`.
        columns = {
            f"c_{name}": torch.tensor(pd.factorize(events[name])[0] + RESERVED_TOKEN_COUNT)
            for name, kind in kinds.items()
            if kind == "category"
        }
        self.sizes = {name: int(tokens.max()) + 1 for name, tokens in columns.items()}

        amount_fields = [name for name, kind in kinds.items() if kind == "amount"]
        self.scalers = dict.fromkeys([*amount_fields, "gap"], "log")
        columns |= {name: torch.tensor(events[name].fillna(0).to_numpy(np.float32)) for name in amount_fields}

        timestamps = events[source["time"]].to_numpy()
        seconds = torch.tensor(_to_seconds(timestamps) if timestamps.dtype.kind == "M" else timestamps.astype(np.int64))
        gap_days = (seconds.diff(prepend=seconds[:1]) / SECONDS_PER_DAY).clamp(min=0)
        columns["event_time"] = seconds
        columns["gap"] = gap_days * torch.tensor(events[user_column].duplicated().to_numpy())

        lengths = events.groupby(user_column, sort=False).size()
        chunks = {name: values.split(lengths.tolist()) for name, values in columns.items()}
        self.by_user = {
            user: {name: chunks[name][index] for name in chunks} for index, user in enumerate(lengths.index)
        }

    def before(self, user: Any, as_of: Any) -> Record:
        """Return the user's events before `as_of`, or all of them if it is None."""
        record = self.by_user[user]
        end = None if as_of is None else int(torch.searchsorted(record["event_time"], _to_seconds(as_of)))
        return {name: values[:end] for name, values in record.items()}


def _to_seconds(timestamps: Any) -> Any:
    return np.asarray(timestamps, "datetime64[s]").astype(np.int64)[()]


class Coles:
    """A GRU over events, trained contrastively on random slices. `Records` describes `sizes` and `scalers`."""

    def __init__(
        self, sizes: dict[str, int], scalers: dict[str, str], setting: Setting, seed: int = 0, device: str = "cpu"
    ) -> None:
        retain_freed_memory()  # autorisk tunes the allocator, so the baseline gets the same benefit.
        torch.manual_seed(seed)
        np.random.seed(seed)
        event_encoder = TrxEncoder(
            embeddings={name: {"in": size, "out": setting.embedding_width} for name, size in sizes.items()},
            numeric_values=scalers,
        )
        sequence_encoder = RnnSeqEncoder(event_encoder, hidden_size=HIDDEN_SIZE, type="gru")
        loss = SoftmaxLoss() if setting.use_softmax_loss else None
        self.module = CoLESModule(sequence_encoder, loss=loss).to(device)
        self._optimizer = torch.optim.Adam(self.module.parameters(), lr=setting.learning_rate, fused=True)
        self._setting = setting
        self._device = device

    def train(self, users: list[Record], seconds: float, clock: Callable[[], float] = time.monotonic) -> float:
        """Train for `seconds` on `clock`, without Lightning's overhead, and return the unpadded events per second."""
        setting = self._setting
        module = self.module.train()
        splitter = SampleSlices(setting.slice_count, setting.min_slice_length, setting.max_slice_length)
        dataset = ColesDataset(users, splitter)
        loader = torch.utils.data.DataLoader(
            dataset,
            setting.batch_size,
            sampler=torch.utils.data.RandomSampler(dataset, num_samples=2**40),
            collate_fn=dataset.collate_fn,
            num_workers=setting.worker_count,
            multiprocessing_context="fork" if setting.worker_count else None,
        )
        event_count = 0
        start_time = None
        for batch, labels in loader:
            with torch.autocast(self._device, torch.bfloat16, enabled=setting.bf16):
                embeddings, labels = module.shared_step(batch.to(self._device), labels.to(self._device))
            module._loss(embeddings.float(), labels).backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
            if start_time is None:  # The first step and the start of the workers are not timed.
                start_time = clock()
                continue
            event_count += int(batch.seq_lens.sum())
            if clock() - start_time >= seconds:
                break
        return event_count / (clock() - start_time)

    @torch.inference_mode()
    def embed(self, samples: list[Record], bf16: bool = True) -> np.ndarray:
        """Return [samples, HIDDEN_SIZE] embeddings, batched by length. An empty history gives zeros."""
        samples = [{name: values[-MAX_EVENTS:] for name, values in record.items()} for record in samples]
        lengths = np.array([len(record["gap"]) for record in samples])
        embeddings = np.zeros((len(samples), HIDDEN_SIZE), np.float32)
        encoder = self.module.eval().seq_encoder
        pending_indices = np.argsort(-lengths)[: np.count_nonzero(lengths)]
        while len(pending_indices):
            batch_size = max(MIN_INFERENCE_BATCH_SIZE, INFERENCE_EVENTS_PER_BATCH // lengths[pending_indices[0]])
            indices, pending_indices = np.split(pending_indices, [batch_size])
            batch = collate_feature_dict([samples[index] for index in indices]).to(self._device)
            with torch.autocast(self._device, torch.bfloat16, enabled=bf16):
                embeddings[indices] = encoder(batch).float().cpu()
        return embeddings
