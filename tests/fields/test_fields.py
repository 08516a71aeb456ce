import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import autorisk
from autorisk.batch import Codes
from autorisk.fields.table import TokenTable
from autorisk.fields.tokens import MISSING_TOKEN, UNKNOWN_TOKEN
from autorisk.registry import FIELDS
from tests.fixtures.builders import TINY_OVERRIDES, make_random_events, make_source_config, stack_vectors
from tests.fixtures.stores import build_test_store

COLUMN_BY_INPUT_TYPE = {"category": "kind", "text": "note", "number": "amount", "time": "time"}


def fit_field(directory, values, field_spec, users=None):
    """Fit one field on `values`. By default each value belongs to a different user."""
    events = pd.DataFrame({"user": range(len(values)) if users is None else users, "x": values})
    return build_test_store(make_source_config(events, {"x": field_spec}), directory).schema[0].fields[0].plugin


def encode_values(field, *values):
    return field.encode_arrays(pa.array(values)).values.tolist()


@pytest.mark.integration
@pytest.mark.parametrize("fusion", ["add", "concat"])
@pytest.mark.parametrize("field_kind", FIELDS.list_names())
def test_train_accepts_missing_values(tmp_path, field_kind, fusion):
    events = make_random_events()
    events["x"] = events[COLUMN_BY_INPUT_TYPE[FIELDS.get(field_kind).reads]].where(events.index % 5 > 0)
    events["all_null"] = None
    config = make_source_config(events, {"x": field_kind, "all_null": field_kind})
    run = autorisk.train(config, tmp_path / "run", [*TINY_OVERRIDES, f"model.fusion={fusion}"])
    vectors = stack_vectors(run.embed())
    assert np.isfinite(vectors).all()
    assert np.isfinite(run.summary["validation_loss"])
    assert len(np.unique(vectors, axis=0)) == len(vectors)


@pytest.mark.integration
def test_train_accepts_arbitrary_field_names(tmp_path):
    names = ["type", "training", "time", "order", "target_account", "a.b", "金额", 'x"; --', "f0", "row"]
    events = make_random_events()
    events = events.rename(columns={"time": "at"}).assign(**dict.fromkeys(names, events["kind"]))
    config = make_source_config(events, dict.fromkeys(names, "category"), time="at", unique=[*names, "at", "amount"])
    run = autorisk.train(config, tmp_path / "run", TINY_OVERRIDES)
    assert list(run.summary["unk_rate"]) == [f"s.{name}" for name in names]
    assert set(run.embed()["events"].to_pylist()) == {40}


def test_category_orders_by_frequency_with_user_threshold(tmp_path):
    values = ["b"] * 3 + ["a"] * 4 + ["single_user"] * 9
    users = [1, 2, 3, 1, 2, 3, 3] + [1] * 9
    field = fit_field(tmp_path, values, "category", users)
    tokens = encode_values(field, "a", "b", "single_user", "new", None)
    assert tokens == [2, 3, UNKNOWN_TOKEN, UNKNOWN_TOKEN, MISSING_TOKEN]


def test_category_hash_buckets_bound_vocabulary(tmp_path):
    values = [f"v{index}" for index in range(500)]
    field = fit_field(tmp_path, values * 3, {"kind": "category", "max_values": 10, "hash_buckets": 20})
    assert set(encode_values(field, *values)) == set(range(2, 32))
    assert field.tokens == 32
    assert encode_values(field, "new") == [UNKNOWN_TOKEN]


def test_amount_buckets_increase_and_separate_signs(tmp_path):
    field = fit_field(tmp_path, [-5.0, *range(1000)], "amount")
    tokens = encode_values(field, -1e9, -0.01, 0.0, 0.01, 500.0, 1e9)
    assert tokens == sorted(set(tokens))
    assert MISSING_TOKEN not in tokens


@pytest.mark.parametrize("value", [0.0, -3.0, 1e300])
def test_amount_accepts_constant_column(tmp_path, value):
    field = fit_field(tmp_path, [value] * 5, "amount")
    assert all(MISSING_TOKEN < token < field.tokens for token in encode_values(field, value, -1.0, 1.0))


def test_text_without_numbers_normalizes_by_magnitude(tmp_path):
    field = fit_field(
        tmp_path, ["overdue 90 days", "overdue 7 days", "code 123456", "逾期"] * 3, {"kind": "text", "numbers": False}
    )
    assert encode_values(field, "overdue 90 days") != encode_values(field, "overdue 7 days")
    assert encode_values(field, "code 123456") == encode_values(field, "CODE 987654")
    assert UNKNOWN_TOKEN not in encode_values(field, "逾期", "overdue 90 days")
    assert encode_values(field, "", None, "ж") == [MISSING_TOKEN, MISSING_TOKEN, UNKNOWN_TOKEN]


def test_text_encode_matches_full_text_tokenization(tmp_path):
    rng = np.random.default_rng(0)
    fragments = [
        "pay",
        "Now",
        " ",
        " ",
        "  ",
        "\t",
        "\n",
        "\u00a0",
        "12",
        "3456",
        "你好",
        "e",
        "\u0301",
        "¨",
        "?",
        "\0",
    ]
    texts = ["".join(rng.choice(fragments, rng.integers(14))) for _ in range(400)]
    field = fit_field(tmp_path, texts[:200], {"kind": "text", "max_tokens": 6, "numbers": False})
    codes = field.encode_arrays(pa.array(texts))
    tokens_by_text = [tokens.tolist() for tokens in np.split(codes.values, codes.offsets[1:-1])]
    assert tokens_by_text == [field._tokenizer.encode(text).ids or [MISSING_TOKEN] for text in texts]
    assert [MISSING_TOKEN] in tokens_by_text
    assert max(map(len, tokens_by_text)) == 6


def test_token_table_sampled_softmax_learns_large_vocabulary():
    torch.manual_seed(0)
    table = TokenTable(2000, 32)
    hidden = torch.randn(2000, 32)
    optimizer = torch.optim.Adam(table.parameters(), 0.05)
    for _ in range(100):
        tokens = torch.randint(2000, (512,))
        table.loss(hidden[tokens], Codes(tokens)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    predictions = (hidden @ table.weight.T).argmax(1)
    assert (predictions == torch.arange(2000)).float().mean() > 0.9
