import numpy as np
import pyarrow as pa
import pytest

from autorisk.data.text_amounts.candidates import find_candidates
from autorisk.utils.numbers_in_text import mask_numbers

SPELLINGS = ["125000", "125,000.00", "125.000", "125.000,00", "1,25,000", "125 000", "125'000.0", "١٢٥٬٠٠٠", "१२५०००"]


def list_amounts(text):
    candidates = find_candidates(pa.array([text]))
    phrases = [candidates.contexts[index].to_phrase() for index in candidates.context_indices]
    return list(zip(phrases, candidates.values.tolist(), strict=True))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Confirmed. Ksh1,250.00 sent to JANE DOE", [("# sent", 1250)]),
        ("New M-PESA balance is Ksh-20.50.", [("new balance #", -20.5)]),
        ("Saldo Rp1.250.000", [("saldo #", 1_250_000)]),
        ("A/c XX1234 debited with Rs.500/-. Avl Bal:INR 1,25,000", [("debited with #", 500), ("avl bal #", 125_000)]),
        ("支出人民币50元，可用余额为1,234.56元", [("支出 #", 50), ("可用 余额 #", 1234.56)]),
        ("Баланс: 1 234,50 руб.", [("баланс #", 1234.5)]),
        ("رصيدك ١٬٢٥٠٫٥٠ د.إ", [("رصيدك #", 1250.5)]),
        ("ยอดคงเหลือ 900บาท", [("ยอดคงเหลือ #", 900)]),
        ("Balance KWD 1.250", [("balance #", 1.25)]),
        ("debited Rs.125.00,01-01-2026", [("debited #", 125)]),
        ("USD .28 spent", [("# spent", 0.28)]),
        ("خصم \u202a245\u200b.500\u202c دينار", [("خصم #", 245.5)]),
        ("额度5万元", [("额度 #", 50_000)]),
        ("You are 30 days overdue", [("# days overdue", 30)]),
    ],
)
def test_find_candidates_reads_value_and_context(text, expected):
    assert list_amounts(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "call 0712345678 or +254 712 345 678 or (202) 555-0134 or +65 9123 4567",
        "account 12345678901, card **1234, A/c XX9876",
        "QGH7XK2P and K7XYZ confirmed",
        "on 12/03/24 at 10:30, 2024-03-12, 12.03.2024, 5 March 2024, the 3rd at 5pm, 3月5日",
        "",
        None,
    ],
)
def test_find_candidates_excludes_identifiers_and_dates(text):
    assert not len(find_candidates(pa.array([text], pa.string())).values)


@pytest.mark.parametrize("template", ["balance is Ksh{}. Thanks", "balance {}", "余额{}元"])
def test_spelling_changes_neither_amount_nor_masked_text(template):
    texts = [template.format(spelling) for spelling in SPELLINGS]
    assert {tuple(list_amounts(text)) for text in texts} == {((list_amounts(texts[0])[0][0], 125_000),)}
    assert len(set(mask_numbers(pa.array(texts)).to_pylist())) == 1


def test_find_candidates_distinguishes_currency_from_abbreviation():
    candidates = find_candidates(pa.array(["Tk 500", "TK 123456", "OTP 123456", "TRY 500", "try 500"]))
    assert candidates.has_currency.tolist() == [True, False, False, True, False]


def test_find_candidates_is_independent_of_batch():
    rng = np.random.default_rng(0)
    fragments = [
        "12",
        "1,250.00",
        "007",
        " ",
        " ",
        "INR",
        "Ksh",
        "X",
        "balance",
        ".",
        "-",
        "元",
        "\x1f",
        "٣",
        "\n",
        "$",
    ]
    texts = ["".join(rng.choice(fragments, rng.integers(9))) for _ in range(150)]
    together = find_candidates(pa.array(texts))
    assert len(together.values) > 30
    for index, text in enumerate(texts):
        alone = find_candidates(pa.array([text]))
        rows = together.text_indices == index
        assert alone.values.tolist() == together.values[rows].tolist()
        assert alone.has_currency.tolist() == together.has_currency[rows].tolist()
