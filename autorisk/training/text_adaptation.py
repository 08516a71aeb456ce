"""Domain adaptation of a pretrained text encoder, by masked language modeling (MLM) on the training texts."""

import logging
import math
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional

from autorisk.fields.text.settings import AdaptationSettings
from autorisk.training.stopping import StoppingCriteria
from autorisk.training.trainer import BatchMetrics, Trainer
from autorisk.utils.devices import move_to_device, select_device, select_precision

MAX_EPOCHS = 3  # More epochs would memorize individual texts.
_BATCH_SIZE = 64
_LEARNING_RATE = 5e-5
_MICRO_BATCH_TOKENS_BY_DEVICE = {"cpu": 512, "cuda": 8192}
# With `max_steps`, the time limit only acts as a timeout, so that the result is reproducible.
_TIME_SCHEDULE_START_FRACTION = 0.9

# BERT's corruption scheme. The last two are fractions of the target tokens; the remaining targets stay unchanged.
_TARGET_FRACTION = 0.15
_MASK_FRACTION = 0.8
_RANDOM_TOKEN_FRACTION = 0.1

log = logging.getLogger(__name__)


def adapt_text_encoder(
    model: Any,
    tokenizer: Tokenizer,
    mask_token_id: int,
    texts: list[str],
    settings: AdaptationSettings,
    has_trained_head: bool,
) -> dict[str, Any]:
    """Train `model` in place. This function is a `TextAdapter`.

    Args:
        model: A Hugging Face model with an MLM head.
        tokenizer: Its tokenizer, with truncation and without padding.
        mask_token_id: The id of the mask token.
        texts: The distinct training texts. Up to one batch of them is held out for validation.
        settings: The step and time limits.
        has_trained_head: Whether the MLM head is pretrained, as opposed to randomly initialized.

    Returns:
        The entry of train.json: the numbers of texts and steps, and the validation loss before and after training.
    """
    if not has_trained_head:
        log.warning("warning: pretrained: the model has no MLM head, so adapting starts a new one and may do harm")
    rng = np.random.default_rng(0)
    device = select_device()
    validation_indices, training_indices = np.split(rng.permutation(len(texts)), [min(_BATCH_SIZE, len(texts) // 10)])
    text_order = np.concatenate([rng.permutation(training_indices) for _ in range(MAX_EPOCHS)])
    max_steps = min(math.ceil(len(text_order) / _BATCH_SIZE), settings.max_steps or len(text_order))
    module = _MlmModule(model, tokenizer, mask_token_id).to(device)

    @torch.no_grad()
    def compute_validation_loss() -> float | None:
        batches = module.eval().collate([texts[index] for index in validation_indices], np.random.default_rng(1))
        if not batches:
            return None
        return float(np.mean([module(move_to_device(batch, device))["loss"].item() for batch in batches]))

    text_count = len(training_indices)
    log.info("Adapting the text encoder to %s texts, for at most %g minutes", f"{text_count:,}", settings.max_minutes)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        initial_loss = compute_validation_loss()
        start_fraction = _TIME_SCHEDULE_START_FRACTION if settings.max_steps else 0.0
        stopping = StoppingCriteria(max_steps, 60 * settings.max_minutes, start_fraction)
        optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)
        shuffled_texts = (texts[index] for index in text_order[: max_steps * _BATCH_SIZE])
        text_batches = batched(shuffled_texts, _BATCH_SIZE)  # noqa: B911 (the last batch may be short)
        steps = (module.collate(list(text_batch), rng) for text_batch in text_batches)
        trainer = Trainer(module, optimizer, stopping, device, select_precision(device), seed=0)
        trainer.fit(micro_batches for micro_batches in steps if micro_batches)
    return {
        "texts": text_count,
        "steps": stopping.state.step_count,
        "loss_before": initial_loss,
        "loss_after": compute_validation_loss(),
    }


class _MlmMicroBatch(NamedTuple):
    """Texts of similar length. All tensors have shape [text_count, token_count]."""

    input_ids: Tensor
    attention_mask: Tensor
    target_mask: Tensor
    labels: Tensor
    loss_weight: float  # Makes the mean loss of a batch's micro-batches the mean over its target tokens.


class _MlmModule(nn.Module):
    """A Hugging Face model with its MLM loss."""

    def __init__(self, model: Any, tokenizer: Tokenizer, mask_token_id: int) -> None:
        super().__init__()
        self.model = model
        self._tokenizer = tokenizer
        self._mask_token_id = mask_token_id

    def collate(self, texts: list[str], rng: np.random.Generator) -> list[_MlmMicroBatch]:
        """Tokenize and corrupt `texts`, and bucket them by length. Micro-batches without a target are dropped."""
        if not texts:
            return []
        encodings = sorted(self._tokenizer.encode_batch_fast(texts), key=len, reverse=True)
        for encoding in encodings:
            encoding.pad(len(encodings[0]), pad_id=self.model.config.pad_token_id or 0)
        labels = np.array([encoding.ids for encoding in encodings], np.int64)
        attention_mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        special_tokens_mask = np.array([encoding.special_tokens_mask for encoding in encodings], np.int64)

        # A draw below 1 makes a token a target, and its value then selects the corruption.
        draws = rng.random(labels.shape) / _TARGET_FRACTION + special_tokens_mask
        random_tokens = rng.integers(self._tokenizer.get_vocab_size(), size=labels.shape)
        conditions = [draws < _MASK_FRACTION, draws < _MASK_FRACTION + _RANDOM_TOKEN_FRACTION]
        input_ids = np.select(conditions, [self._mask_token_id, random_tokens], labels)
        target_mask = draws < 1

        max_token_count = _MICRO_BATCH_TOKENS_BY_DEVICE[self.model.device.type]
        buckets = [
            (rows, columns)
            for rows, columns in _bucket_by_length(attention_mask.sum(axis=1), max_token_count)
            if target_mask[rows].any()
        ]
        return [
            _MlmMicroBatch(
                input_ids=torch.tensor(input_ids[bucket]),
                attention_mask=torch.tensor(attention_mask[bucket]),
                target_mask=torch.tensor(target_mask[bucket]),
                labels=torch.tensor(labels[bucket]),
                loss_weight=len(buckets) / int(target_mask.sum()),
            )
            for bucket in buckets
        ]

    def forward(self, batch: _MlmMicroBatch) -> BatchMetrics:
        def select_targets(_module: Any, _inputs: Any, output: Any) -> None:
            """Drop the other positions, where computing vocabulary logits would cost as much as the encoder."""
            output.last_hidden_state = output.last_hidden_state[batch.target_mask][None]

        with self.model.base_model.register_forward_hook(select_targets):
            logits = self.model(input_ids=batch.input_ids, attention_mask=batch.attention_mask).logits[0]
        loss = functional.cross_entropy(logits.float(), batch.labels[batch.target_mask], reduction="sum")
        return {"loss": batch.loss_weight * loss}


def _bucket_by_length(lengths: np.ndarray, max_token_count: int) -> list[tuple[slice, slice]]:
    """Return (rows, columns) of consecutive buckets of at most `max_token_count` padded tokens, or of one text.

    `lengths` must be descending. Texts without tokens at its end may be omitted.
    """
    buckets = []
    start = 0
    while start < len(lengths) and lengths[start] > 0:
        length = int(lengths[start])
        stop = start + max(1, max_token_count // length)
        buckets.append((slice(start, stop), slice(length)))
        start = stop
    return buckets
