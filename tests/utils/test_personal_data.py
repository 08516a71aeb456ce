import pyarrow as pa

from autorisk.utils.personal_data import remove_personal_words


def test_remove_personal_words_retains_ordinary_words():
    texts = ["Rent Anna Quist", "Paid", "", "to Zorka Quist, zq@example.com", "Rent for AC017", "Rent", "Anna", "Paid"]
    redacted_texts = remove_personal_words(pa.array(texts), pa.array(["AC017"])).to_pylist()
    assert " ".join(redacted_texts).split() == ["Rent", "Paid", "to", "Rent", "for", "Rent", "Paid"]


def test_remove_personal_words_accepts_empty_array():
    assert remove_personal_words(pa.array([], pa.string()), pa.array(["AC017"])).to_pylist() == []
