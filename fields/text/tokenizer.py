"""Training and applying a byte-pair encoding (BPE) tokenizer whose vocabulary has only words that users share."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from autorisk.batch import ArrayCodes
from autorisk.fields.tokens import MISSING_TOKEN, UNKNOWN_TOKEN
from autorisk.utils.ragged import gather_ragged

_SPECIAL_TOKENS = ["[MISSING]", "[UNK]"]  # In the order of their ids.
_WORD_BATCH_SIZE = 16_384
_MAX_CHARACTERS_PER_TOKEN = 32


def truncate_texts(texts: pa.Array, max_tokens: int) -> pa.Array:
    """Drop the characters that cannot be within the first `max_tokens` tokens, to avoid tokenizing huge values."""
    return pc.utf8_slice_codeunits(texts, 0, max_tokens * _MAX_CHARACTERS_PER_TOKEN)


def train_tokenizer(
    user_texts: Iterable[tuple[int, str]], vocabulary_size: int, min_users_per_word: int, min_users_per_character: int
) -> Tokenizer:
    """Train a BPE tokenizer, counting each word once per user.

    Args:
        user_texts: Pairs of a user index and a text.
        vocabulary_size: The maximum number of subwords.
        min_users_per_word: Words of fewer users are excluded from training.
        min_users_per_character: Characters of this many users are in the alphabet, even if their words are excluded.
    """
    normalizer = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.BertNormalizer(strip_accents=False),
            # A number keeps its first digit and its length (1234 becomes 1000); from five digits on, only its length.
            normalizers.Replace(Regex(r"(?<=\d)\d"), "0"),
            normalizers.Replace(Regex(r"\d(?=0{4})"), "0"),
        ]
    )
    pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Digits()])
    users_per_word, users_per_character = _count_users(user_texts, normalizer, pre_tokenizer)

    training_tokenizer = Tokenizer(models.BPE(unk_token=_SPECIAL_TOKENS[UNKNOWN_TOKEN], fuse_unk=True))
    training_tokenizer.pre_tokenizer = pre_tokenizer
    alphabet = [character for character, count in users_per_character.items() if count >= min_users_per_character]
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary_size, special_tokens=_SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    corpus = (f"{word} " * count for word, count in users_per_word.items() if count >= min_users_per_word)
    training_tokenizer.train_from_iterator(corpus, trainer)

    # A new tokenizer has no added tokens, so a literal "[UNK]" in a text is not parsed as a special token.
    tokenizer = Tokenizer(training_tokenizer.model)
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    return tokenizer


def _count_users(
    user_texts: Iterable[tuple[int, str]],
    normalizer: normalizers.Normalizer,
    pre_tokenizer: pre_tokenizers.PreTokenizer,
) -> tuple[Counter[str], Counter[str]]:
    """Return the number of distinct users of each normalised word, and of each character."""
    raw_words_by_user: dict[int, set[str]] = defaultdict(set)
    for user_index, text in user_texts:
        raw_words_by_user[user_index].update(text.split())
    users_per_word: Counter[str] = Counter()
    users_per_character: Counter[str] = Counter()
    split_cache: dict[str, list[str]] = {}
    for raw_words in raw_words_by_user.values():
        # `raw_words - split_cache.keys()` would iterate over the entire cache for each user.
        for raw_word in raw_words.difference(split_cache):
            splits = pre_tokenizer.pre_tokenize_str(normalizer.normalize_str(raw_word))
            split_cache[raw_word] = [word for word, _ in splits]
        words = {word for raw_word in raw_words for word in split_cache[raw_word]}
        users_per_word.update(words)
        users_per_character.update(set("".join(words)))
    return users_per_word, users_per_character


def encode_texts(tokenizer: Tokenizer, texts: pa.Array, max_tokens: int) -> ArrayCodes:
    """Return ragged codes with the first `max_tokens` token ids of each text, or `MISSING_TOKEN` if it has none.

    Each distinct word is tokenized only once. `texts` must have no nulls.
    """
    word_lists = pc.split_pattern(texts, " ")
    encoded_words = word_lists.flatten().dictionary_encode()
    distinct_words = encoded_words.dictionary
    ids_by_word = [
        encoding.ids
        for start in range(0, len(distinct_words), _WORD_BATCH_SIZE)
        for encoding in tokenizer.encode_batch_fast(distinct_words[start : start + _WORD_BATCH_SIZE].to_pylist())
    ]
    token_ids, word_offsets = gather_ragged(
        np.fromiter(chain.from_iterable(ids_by_word), np.int32),
        np.cumsum([0, *map(len, ids_by_word)]),
        encoded_words.indices.to_numpy(),
    )

    text_offsets = word_offsets[word_lists.offsets.to_numpy()]
    token_counts = np.diff(text_offsets)
    output_lengths = token_counts.clip(1, max_tokens)
    output_offsets = np.append(0, output_lengths.cumsum())
    # A text without tokens indexes the appended `MISSING_TOKEN`.
    token_ids = np.append(token_ids, np.int32(MISSING_TOKEN))
    starts = np.where(token_counts, text_offsets[:-1], text_offsets[-1])
    token_indices = np.arange(output_offsets[-1]) + np.repeat(starts - output_offsets[:-1], output_lengths)
    return ArrayCodes(token_ids[token_indices], output_offsets)
