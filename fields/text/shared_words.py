"""Removal of rare words from texts, so that an encoder that trains on them cannot memorise private words."""

import re
from collections import Counter

import numpy as np
from scipy import sparse

# Thai, Lao, Myanmar, Khmer, kana and CJK ideographs: scripts without spaces, in which each character is a word.
_UNSPACED_RANGES = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_COMBINING_MARK_RANGES = "\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # In words, but not matched by \w.
_WORD_PATTERN = re.compile(rf"(?:[^\W{_UNSPACED_RANGES}]|[{_COMBINING_MARK_RANGES}])+|\S")


def remove_rare_words(texts: list[str], user_text_matrix: sparse.csr_array, min_users: int) -> list[str]:
    """Remove the words of fewer than `min_users` users, and return the distinct non-empty texts in sorted order.

    Args:
        texts: The distinct texts.
        user_text_matrix: Boolean incidence matrix, shape [user_count, len(texts)].
        min_users: The k-anonymity threshold. Words are compared in lower case.
    """
    users_per_word: Counter[str] = Counter()
    for text_indices in np.split(user_text_matrix.indices, user_text_matrix.indptr[1:-1]):
        user_text = " ".join(texts[index] for index in text_indices).lower()
        users_per_word.update(set(_WORD_PATTERN.findall(user_text)))

    def redact_word(match: re.Match[str]) -> str:
        return match[0] if users_per_word[match[0].lower()] >= min_users else " "

    return sorted({" ".join(_WORD_PATTERN.sub(redact_word, text).split()) for text in texts} - {""})
