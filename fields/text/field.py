"""The `Field` implementation for text."""

import json
from typing import Any

import pyarrow as pa
from tokenizers import Tokenizer

from autorisk.batch import ArrayCodes
from autorisk.fields.text import language_model
from autorisk.fields.text.settings import PRETRAINED_SETTINGS, AdaptationSettings, TextSettings
from autorisk.fields.text.tokenizer import encode_texts, train_tokenizer, truncate_texts
from autorisk.fields.tokens import UNKNOWN_TOKEN
from autorisk.plugins import Column, Field
from autorisk.utils.numbers_in_text import mask_numbers
lazy from autorisk.batch import Codes, Timing
lazy from autorisk.fields.text.pooling import ConvTextEmbedding, MeanTextEmbedding
lazy from autorisk.fields.text.pretrained import PretrainedVectorizer, fit_pretrained_encoder

__all__ = ["PRETRAINED_SETTINGS", "AdaptationSettings", "TextField"]

_MAX_TOKENIZER_TRAINING_BYTES = 30_000_000


class TextField(Field):
    """A variable number of subword tokens per event, and with `pretrained` also that encoder's vector of the text."""

    Settings = TextSettings
    reads = "text"
    supports_array_codes = True

    def check(self) -> None:
        if self.settings.pretrained:
            language_model.locate_model(self.settings.pretrained, self.settings.revision, config_only=True)

    def outside_digest(self) -> str | None:
        if not self.settings.pretrained:
            return None
        directory = language_model.locate_model(self.settings.pretrained, self.settings.revision)
        return language_model.hash_model_files(directory)

    def fit(self, column: Column) -> dict[str, Any]:
        settings = self.settings
        texts, user_indices, min_users_per_word = column.shared_texts(settings.min_count, settings.personal)
        texts = self._mask_numbers(texts)
        pairs = pa.table({"user": user_indices, "text": truncate_texts(texts, settings.max_tokens)})
        distinct_pairs = pairs.group_by(["user", "text"], use_threads=False).aggregate([])
        stride = 1 + distinct_pairs["text"].nbytes // _MAX_TOKENIZER_TRAINING_BYTES
        user_texts = zip(
            distinct_pairs["user"][::stride].to_pylist(), distinct_pairs["text"][::stride].to_pylist(), strict=True
        )
        tokenizer = train_tokenizer(user_texts, settings.vocabulary, min_users_per_word, settings.min_count)
        state = {"tokenizer": json.loads(tokenizer.to_str())}
        if settings.pretrained:
            state |= fit_pretrained_encoder(texts, user_indices, min_users_per_word, column.file, settings)
        return state

    def restore(self, state: dict[str, Any]) -> None:
        self._tokenizer = Tokenizer.from_str(json.dumps(state["tokenizer"]))
        self._tokenizer.enable_truncation(self.settings.max_tokens)
        if self.settings.pretrained:
            self.vectorizer = PretrainedVectorizer(state, self.settings.precision, self.settings.numbers)

    @property
    def tokens(self) -> int:
        return self._tokenizer.get_vocab_size()

    def encode(self, values: pa.Array) -> ArrayCodes:
        texts = self._mask_numbers(values.fill_null(""))
        encoded_texts = truncate_texts(texts, self.settings.max_tokens).dictionary_encode()
        distinct_codes = encode_texts(self._tokenizer, encoded_texts.dictionary, self.settings.max_tokens)
        return distinct_codes.take(encoded_texts.indices.to_numpy())

    def name_of(self, token: int) -> str | None:
        """Return the subword of `token` if it is alphabetic. The surrounding text is private and must not be quoted."""
        subword = self._tokenizer.id_to_token(token) if token > UNKNOWN_TOKEN else None
        return subword if subword and subword.isalpha() else None

    def has_word(self, word: str) -> bool:
        """Return whether `word` is in the vocabulary, which holds only words that many users share and no names."""
        pieces = self._tokenizer.pre_tokenizer.pre_tokenize_str(self._tokenizer.normalizer.normalize_str(word))
        return all(self._tokenizer.token_to_id(piece) is not None for piece, _ in pieces)

    def embedding(self, width: int) -> MeanTextEmbedding:
        embedding_class = ConvTextEmbedding if self.settings.pool == "conv" else MeanTextEmbedding
        embedding = embedding_class(self.tokens, width)
        if self.vectorizer:
            embedding.add_pretrained_projection(self.vectorizer.width)
        return embedding

    def in_sequence(self, codes: Codes, timing: Timing) -> Codes:
        return codes.drop_unused_vectors()

    def count_unknown(self, codes: Codes | ArrayCodes) -> int:
        return int((codes.values == UNKNOWN_TOKEN).sum())

    def _mask_numbers(self, texts: pa.Array) -> pa.Array:
        """Mask the numbers if amount fields carry them, so that no token depends on how a number is written."""
        return mask_numbers(texts) if self.settings.numbers else texts
