"""Text vectors from a pretrained encoder: the IDF-weighted mean of its last hidden states."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from safetensors.torch import save
from scipy import sparse
from tokenizers import Encoding, Tokenizer

from autorisk.errors import InputError
from autorisk.fields.text import language_model
from autorisk.fields.text.adapter import get_text_adapter
from autorisk.fields.text.settings import TextSettings
from autorisk.fields.text.shared_words import remove_rare_words
from autorisk.fields.text.tokenizer import truncate_texts
from autorisk.utils.devices import requested_device, retain_freed_memory, select_device
from autorisk.utils.frequencies import compute_idf
from autorisk.utils.hashing import hash_files
from autorisk.utils.numbers_in_text import mask_numbers
from autorisk.utils.personal_data import LONG_DIGIT_RUN_PATTERN

_TOKENIZER_BATCH_SIZE = 16_384
_MAX_TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 32_768}
_DEFAULT_MAX_POSITIONS = 512
_WEIGHTS_KEY = "encoder.safetensors"
_TOKENIZER_KEY = "tokenizer.json"


def fit_pretrained_encoder(
    values: pa.Array,
    user_indices: np.ndarray,
    min_users: int,
    get_file_path: Callable[[str], Path],
    settings: TextSettings,
) -> dict[str, Any]:
    """Save the encoder, after adapting it if `settings.adapt` is set, and fit the IDF of its vocabulary.

    Args:
        values: The training texts.
        user_indices: The user of each text. For the IDF, all texts of one user are one document.
        min_users: The number of users that must share a word for it to affect the saved state.
        get_file_path: `Column.file`.
        settings: The field's settings, with `pretrained` set.

    Returns:
        The state for `PretrainedVectorizer`.
    """
    assert settings.pretrained
    directory = language_model.locate_model(settings.pretrained, settings.revision)
    model, model_tokenizer, has_trained_head = language_model.load_pretrained_model(
        directory, with_mlm_head=settings.adapt is not None
    )
    max_positions = getattr(model.config, "max_position_embeddings", _DEFAULT_MAX_POSITIONS)
    max_length = min(settings.max_length, model_tokenizer.model_max_length, max_positions)
    tokenizer_path = get_file_path(_TOKENIZER_KEY)
    tokenizer_path.write_text(model_tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
    tokenizer = _load_tokenizer(tokenizer_path, max_length)

    encoded_values = values.dictionary_encode()
    texts = _preprocess_texts(encoded_values.dictionary, max_length)
    distinct_users, user_rows = np.unique(user_indices, return_inverse=True)
    user_text_matrix = _create_incidence_matrix(
        user_rows, encoded_values.indices.to_numpy(), (len(distinct_users), len(texts))
    )
    state: dict[str, Any] = {"idf": _fit_idf(tokenizer, texts, user_text_matrix, min_users), "max_length": max_length}
    if settings.adapt:
        adapt_encoder = get_text_adapter()
        shared_texts = remove_rare_words(texts, user_text_matrix, min_users)
        state["adaptation"] = adapt_encoder(
            model, tokenizer, model_tokenizer.mask_token_id, shared_texts, settings.adapt, has_trained_head
        )
        model = model.base_model

    weights = {
        key: weight.cpu().clone().contiguous()
        for key, weight in model.state_dict().items()
        if not language_model.is_unused_weight(key)
    }
    weights_path = get_file_path(_WEIGHTS_KEY)
    weights_path.write_bytes(save(weights))
    return state | {
        _WEIGHTS_KEY: weights_path,
        _TOKENIZER_KEY: tokenizer_path,
        "encoder": language_model.read_model_config(directory),
        "width": model.config.hidden_size,
        "digest": hash_files([weights_path, tokenizer_path]),
    }


class PretrainedVectorizer:
    """The `Vectorizer` of a text field with `pretrained`. The encoder is loaded on first use.

    Args:
        state: The result of `fit_pretrained_encoder`.
        precision: `fp32` or `bf16`.
        masks_numbers: Whether each number is replaced by `0` first.
    """

    def __init__(self, state: dict[str, Any], precision: str, masks_numbers: bool) -> None:
        self.width: int = state["width"]
        self._state = state
        self._masks_numbers = masks_numbers
        self._dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self._device_name = requested_device.get()

    def preprocess_values(self, values: pa.Array) -> list[str]:
        return _preprocess_texts(mask_numbers(values) if self._masks_numbers else values, self._state["max_length"])

    def compute_vectors(self, inputs: list[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        retain_freed_memory()
        # Batches of similar length need little padding. Characters approximate the length until texts are tokenized.
        input_order = np.argsort([-len(text) for text in inputs], kind="stable")
        for start in range(0, len(inputs), _TOKENIZER_BATCH_SIZE):
            tokenizer, model = self._tokenizer_and_model
            input_indices = input_order[start : start + _TOKENIZER_BATCH_SIZE]
            encodings = tokenizer.encode_batch_fast([inputs[index] for index in input_indices])
            token_counts = np.array([len(encoding) for encoding in encodings])
            pending_indices = np.argsort(-token_counts, kind="stable")
            while len(pending_indices):
                padded_length = max(1, token_counts[pending_indices[0]])
                batch_size = max(1, _MAX_TOKENS_PER_BATCH[model.device.type] // padded_length)
                batch_indices, pending_indices = np.split(pending_indices, [batch_size])
                batch_encodings = [encodings[index] for index in batch_indices]
                yield input_indices[batch_indices], self._embed_batch(model, batch_encodings, padded_length)

    @torch.inference_mode()
    def _embed_batch(self, model: Any, encodings: list[Encoding], padded_length: int) -> np.ndarray:
        """Return each text's IDF-weighted mean hidden state followed by its total weight: [batch_size, width + 1]."""
        for encoding in encodings:
            encoding.pad(padded_length, pad_id=model.config.pad_token_id or 0)
        token_ids = np.array([encoding.ids for encoding in encodings])
        is_special = np.array([encoding.special_tokens_mask for encoding in encodings], bool)
        attention_mask = np.array([encoding.attention_mask for encoding in encodings])
        attention_mask[:, 0] = 1  # A text without tokens would otherwise have a fully masked softmax.
        output = model(
            input_ids=torch.tensor(token_ids, device=model.device),
            attention_mask=torch.tensor(attention_mask, device=model.device),
        )
        weights = torch.tensor(self._state["idf"][token_ids] * ~is_special, device=model.device)
        total_weights = weights.sum(1, keepdim=True)
        weighted_sums = (weights[:, None] @ output.last_hidden_state.float())[:, 0]
        return torch.cat([weighted_sums / total_weights.clamp(min=1), total_weights], dim=1).cpu().numpy()

    @cached_property
    def _tokenizer_and_model(self) -> tuple[Tokenizer, Any]:
        weights_path = self._state[_WEIGHTS_KEY]
        tokenizer_path = self._state[_TOKENIZER_KEY]
        paths = [weights_path, tokenizer_path]
        if not all(path.is_file() for path in paths) or hash_files(paths) != self._state["digest"]:
            raise InputError(
                f"{weights_path.parent}: its text encoder is not the one it was trained with; copy the directory again"
            )
        model = language_model.load_stored_encoder(self._state["encoder"], weights_path)
        model = model.to(select_device(self._device_name), self._dtype)
        return _load_tokenizer(tokenizer_path, self._state["max_length"]), model


def _preprocess_texts(values: pa.Array, max_length: int) -> list[str]:
    """Truncate the texts and zero their long digit runs, so that messages that differ by a one-time code are equal."""
    texts = truncate_texts(values.fill_null(""), max_length).to_pylist()
    return [LONG_DIGIT_RUN_PATTERN.sub(lambda match: re.sub(r"\d", "0", match[0]), text) for text in texts]


def _load_tokenizer(path: Path, max_length: int) -> Tokenizer:
    tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length)
    tokenizer.encode_special_tokens = True  # A literal "[SEP]" in a text is not a special token.
    return tokenizer


def _fit_idf(tokenizer: Tokenizer, texts: list[str], user_text_matrix: sparse.csr_array, min_users: int) -> np.ndarray:
    """Return the float32 IDF of each token id, with one document per user."""
    vocabulary_size = max(tokenizer.get_vocab().values()) + 1
    text_token_blocks = [sparse.csr_array((0, vocabulary_size), dtype=bool)]
    for start in range(0, len(texts), _TOKENIZER_BATCH_SIZE):
        encodings = tokenizer.encode_batch_fast(texts[start : start + _TOKENIZER_BATCH_SIZE])
        ids_by_text = [encoding.ids for encoding in encodings]
        text_indices = np.repeat(np.arange(len(ids_by_text)), list(map(len, ids_by_text)))
        token_ids = np.fromiter(chain.from_iterable(ids_by_text), np.int32)
        text_token_blocks.append(_create_incidence_matrix(text_indices, token_ids, (len(ids_by_text), vocabulary_size)))
    users_per_token = (user_text_matrix @ sparse.vstack(text_token_blocks, "csr")).sum(axis=0)
    users_per_token[users_per_token < min_users] = 0  # Otherwise the IDF would reveal which rare words occurred.
    return compute_idf(users_per_token, user_text_matrix.shape[0]).astype(np.float32)


def _create_incidence_matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)
