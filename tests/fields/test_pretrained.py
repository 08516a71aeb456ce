import json
import os
import shutil
import socket
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.feature_extraction.text import TfidfVectorizer
lazy import transformers

import autorisk
from autorisk import InputError
from autorisk.config import load_config
from autorisk.fields.text import language_model, pretrained
from autorisk.utils.artifact_format import compute_fingerprint
from autorisk.utils.hashing import hash_file
from autorisk.utils.serialization import read_json, write_json
from tests.fixtures.builders import TINY_OVERRIDES, make_source_config, stack_vectors
from tests.fixtures.processes import run_cli

pytestmark = pytest.mark.integration

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
NO_ENCODER_OVERRIDES = ["model.encoder=none"]
PHRASES = [
    "paid the rent",
    "late fee again",
    "coffee with milk",
    "你好 世界",
    "see you at the station tonight, my friend",
]


def make_messages(user_count=12, messages_per_user=6):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(PHRASES, rng.integers(1, 3))) for _ in range(user_count * messages_per_user)]
    users = np.repeat([f"u{index:02}" for index in range(user_count)], messages_per_user)
    return pd.DataFrame({"user": users, "text": texts})


def make_text_config(table, model, source_keys=None, **field_settings):
    fields = {"text": {"kind": "text", "pretrained": str(model), **field_settings}}
    return make_source_config(table, fields, **(source_keys or {}))


def corrupt_last_weight(path):
    path.write_bytes(path.read_bytes()[:-4] + np.float32(3).tobytes())


@pytest.fixture(scope="module")
def tiny_bert(tmp_path_factory):
    """The directory of a random one-layer BERT with an MLM head and MiniLM's tokenizer."""
    directory = tmp_path_factory.mktemp("models") / "tiny_bert"
    torch.manual_seed(0)
    config = transformers.BertConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    transformers.BertForMaskedLM(config).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(language_model.locate_model(MINILM)).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def minilm_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "minilm"
    return autorisk.train(make_text_config(make_messages(), MINILM), run_directory, NO_ENCODER_OVERRIDES)


@pytest.fixture
def encoded_texts(monkeypatch):
    """A list that records every input of a pretrained encoder."""
    texts = []
    compute_vectors = pretrained.PretrainedVectorizer.compute_vectors

    def record_inputs(self, inputs):
        texts.extend(inputs)
        return compute_vectors(self, inputs)

    monkeypatch.setattr(pretrained.PretrainedVectorizer, "compute_vectors", record_inputs)
    return texts


def test_embed_matches_idf_weighted_hidden_states(minilm_run):
    model_directory = language_model.locate_model(MINILM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    model = transformers.AutoModel.from_pretrained(model_directory)
    texts_by_user = make_messages().groupby("user").text.agg(list)
    vectorizer = TfidfVectorizer(analyzer=lambda texts: tokenizer.tokenize(" ".join(texts))).fit(texts_by_user)
    idf = dict(zip(vectorizer.get_feature_names_out(), vectorizer.idf_, strict=True))
    for texts, vector in zip(texts_by_user[:3], stack_vectors(minilm_run.embed()), strict=False):
        with torch.no_grad():
            states = torch.cat([model(**tokenizer(text, return_tensors="pt"))[0][0, 1:-1] for text in texts])
        weights = [idf[token] for text in texts for token in tokenizer.tokenize(text)]
        np.testing.assert_allclose(vector, np.average(states.numpy(), axis=0, weights=weights), atol=1e-4)


def test_embed_batch_invariant_with_edge_case_texts(minilm_run):
    texts = ["new words", "long " * 100_000, "[SEP] [MASK]", None, "\u200b"]
    messages = pd.DataFrame({"user": list("abcde"), "text": texts})
    batch_vectors = stack_vectors(minilm_run.embed(sources={"s": messages}))
    single_vector = stack_vectors(minilm_run.embed(sources={"s": messages[:1]}))
    np.testing.assert_allclose(batch_vectors[:1], single_vector, atol=1e-4)
    assert np.isfinite(batch_vectors).all()
    assert batch_vectors.any(axis=1).tolist() == [True, True, True, False, False]


def test_store_encodes_each_distinct_text_once(tiny_bert, tmp_path, encoded_texts):
    one_time_codes = pd.DataFrame({"user": "u00", "text": [f"your code is {100_000 + index}" for index in range(50)]})
    messages = pd.concat([make_messages()] * 20 + [one_time_codes])
    messages.to_parquet(tmp_path / "rows.parquet")
    config = make_text_config(tmp_path / "rows.parquet", tiny_bert)
    autorisk.check(make_text_config(messages, tiny_bert, adapt={}))
    assert not encoded_texts
    run = autorisk.train(config, tmp_path / "first", NO_ENCODER_OVERRIDES)
    assert sorted(encoded_texts) == sorted({*make_messages().text, "your code is 0 "})
    assert len(np.load(run.run_directory.store_directory / "0" / "codes0_vectors.npy")) == len(encoded_texts)

    encoded_texts.clear()
    autorisk.train(config, tmp_path / "second", NO_ENCODER_OVERRIDES)
    extended_messages = pd.concat([messages, pd.DataFrame({"user": ["v"], "text": ["brand new"]})])
    extended_messages.to_parquet(tmp_path / "extended.parquet")
    extended_vectors = stack_vectors(run.embed(sources={"s": tmp_path / "extended.parquet"}))
    np.testing.assert_allclose(extended_vectors[:-1], stack_vectors(run.embed()), atol=1e-6)
    assert encoded_texts == ["brand new"]


def test_model_directory_includes_verified_encoder(tiny_bert, tmp_path):
    encoder_directory = Path(shutil.copytree(tiny_bert, tmp_path / "encoder"))
    config = make_text_config(make_messages(), encoder_directory)
    run = autorisk.train(config, tmp_path / "run", NO_ENCODER_OVERRIDES)
    expected = stack_vectors(run.embed())
    model_directory = run.model_directory.rename(tmp_path / "moved")

    corrupt_last_weight(encoder_directory / "model.safetensors")
    second_run = autorisk.train(config, tmp_path / "second", NO_ENCODER_OVERRIDES)
    assert (second_run.run_directory.store_directory / "store.json").stat().st_nlink == 1  # The store is not reused.
    shutil.rmtree(encoder_directory)
    np.testing.assert_allclose(stack_vectors(autorisk.load(model_directory).embed(config)), expected, atol=1e-6)

    loaded_run = autorisk.load(model_directory)
    corrupt_last_weight(next(model_directory.glob("*encoder.safetensors")))
    with pytest.raises(InputError, match="not the one it was trained with"):
        loaded_run.embed(config)
    with pytest.raises(InputError, match="do not match their fingerprint"):
        autorisk.load(model_directory)


def test_adapt_learns_without_private_or_held_out_text(tiny_bert, tmp_path):
    def train_adapted(run_name, rare_word, held_out_text):
        messages = make_messages(40).assign(time="2024-01-01")
        messages.loc[0, "text"] += f" {rare_word}"
        messages.loc[1::6, "text"] += f" call {len(rare_word)}55-867-5309"
        messages = pd.concat([messages, make_messages(40).assign(time="2024-08-01", text=held_out_text)])
        config = make_text_config(messages, tiny_bert, {"time": "time"}, adapt={"max_steps": 3})
        config["split"] = {"oot_from": "2024-07-01"}
        return autorisk.train(config, tmp_path / run_name, NO_ENCODER_OVERRIDES)

    run = train_adapted("first", "zanzibar", "winter storm")
    other_run = train_adapted("second", "tundra", "summer rain")
    for filename in ("field.0.0.encoder.safetensors", "fields.safetensors"):  # The weights and the IDF.
        assert hash_file(run.model_directory / filename) == hash_file(other_run.model_directory / filename)
    content = b" ".join(path.read_bytes() for path in run.model_directory.rglob("*.*"))
    assert {path.suffix for path in run.model_directory.rglob("*.*")} == {".json", ".safetensors", ".md"}
    assert not any(private.encode() in content for private in ("867-5309", PHRASES[0], str(tiny_bert.parent)))

    statistics = run.summary["adaptation"]["s.text"]
    assert statistics["steps"] == 3
    assert statistics["loss_after"] < statistics["loss_before"]
    key = "encoder.layer.0.output.dense.weight"
    adapted_weight = load_file(next(run.model_directory.glob("*encoder.safetensors")))[key]
    assert not torch.equal(adapted_weight, load_file(tiny_bert / "model.safetensors")[f"bert.{key}"])


@pytest.mark.parametrize("model_type", ["roberta", "distilbert", "mpnet"])
def test_adapt_supports_architecture(tiny_bert, tmp_path, model_type):
    directory = tmp_path / model_type
    model_config = transformers.AutoConfig.for_model(
        model_type, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=30_522
    )
    transformers.AutoModelForMaskedLM.from_config(model_config).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(tiny_bert).save_pretrained(directory)
    config = make_text_config(make_messages(), directory, adapt={"max_steps": 1})
    run = autorisk.train(config, tmp_path / "run", NO_ENCODER_OVERRIDES)
    assert run.summary["adaptation"]["s.text"]["steps"] == 1
    assert stack_vectors(run.embed()).all()


def test_embed_returns_zeros_for_null_column(tiny_bert, tmp_path):
    config = make_text_config(make_messages().assign(text=None), tiny_bert, adapt={})
    assert not stack_vectors(autorisk.train(config, tmp_path / "run", NO_ENCODER_OVERRIDES).embed()).any()


def test_adapt_stops_at_max_minutes(tiny_bert, tmp_path, monkeypatch):
    monkeypatch.setattr("autorisk.training.text_adaptation.MAX_EPOCHS", 10_000)
    config = make_text_config(make_messages(), tiny_bert, adapt={"max_minutes": 1e-4})
    run = autorisk.train(config, tmp_path / "run", NO_ENCODER_OVERRIDES)
    assert run.summary["adaptation"]["s.text"]["steps"] < 1000


def test_profile_text_config_end_to_end(synthetic_config_path, tmp_path):
    overrides = [f"sources.sms.fields.body.pretrained={MINILM}", "sources.sms.fields.body.adapt.max_steps=1"]
    run = autorisk.train(synthetic_config_path.with_name("profile_text.yaml"), tmp_path / "run", overrides)
    assert stack_vectors(run.embed()).shape[1] == 384
    assert {"vectors_forest", "tfidf"} <= {row["method"] for row in autorisk.evaluate(run, "gender").metrics}
    assert 0 < np.std(run.score("gender", method="vectors_forest")["probability"].to_numpy()) < 1
    with pytest.raises(InputError, match="no encoder for fine-tuning"):
        autorisk.finetune(run, "gender")


@pytest.mark.parametrize("fusion", ["add", "concat"])
def test_sequence_encoder_uses_pretrained_vectors(tiny_bert, tmp_path, fusion):
    config = make_text_config(make_messages(), tiny_bert)
    run = autorisk.train(config, tmp_path / "run", [*TINY_OVERRIDES, f"model.fusion={fusion}"])
    messages = pd.DataFrame({"user": ["a", "b"], "text": ["ж", "я"]})  # Both are [UNK] in the field's own vocabulary.
    first_vector, second_vector = stack_vectors(run.embed(sources={"s": messages}))
    assert np.isfinite(run.summary["validation_loss"])
    assert np.abs(first_vector - second_vector).max() > 1e-3
    np.testing.assert_allclose(stack_vectors(run.embed(sources={"s": messages[:1]}))[0], first_vector, atol=1e-4)


def test_load_config_resolves_pretrained_path_or_hub_id(tmp_path, monkeypatch):
    (tmp_path / "configs" / "models" / "local").mkdir(parents=True)
    (tmp_path / "hub" / "name").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)

    def resolve_pretrained(name, *overrides):
        config_path = tmp_path / "configs" / "c.yaml"
        write_json(config_path, make_text_config("rows.csv", name))
        return load_config(load_config(config_path, overrides)).sources["s"].fields["text"].pretrained

    assert resolve_pretrained("models/local") == str(tmp_path / "configs" / "models" / "local")
    assert resolve_pretrained("../absent") == str(tmp_path / "absent")
    assert resolve_pretrained("hub/name") == "hub/name"
    assert resolve_pretrained(MINILM, "sources.s.fields.text.pretrained=hub/name") == str(tmp_path / "hub" / "name")


def test_load_ignores_custom_code_and_pickles(tiny_bert, tmp_path):
    encoder_directory = Path(shutil.copytree(tiny_bert, tmp_path / "untrusted"))
    marker_path = tmp_path / "executed"
    (encoder_directory / "custom.py").write_text(f"open({str(marker_path)!r}, 'w')")
    unsafe_keys = {"auto_map": {"AutoModel": "custom.Model"}, "attn_implementation": "absent"}
    encoder_config = read_json(encoder_directory / "config.json") | unsafe_keys
    write_json(encoder_directory / "config.json", encoder_config)
    config = make_text_config(make_messages(), encoder_directory)
    model_directory = autorisk.train(config, tmp_path / "run", NO_ENCODER_OVERRIDES).model_directory

    schema = read_json(model_directory / "fields.json")
    schema["sources"][0]["fields"][0]["state"]["encoder"] |= unsafe_keys
    write_json(model_directory / "fields.json", schema)
    metadata = read_json(model_directory / "model.json")
    metadata["fingerprint"] = compute_fingerprint(model_directory, metadata)  # A checksum, not a signature.
    write_json(model_directory / "model.json", metadata)
    assert stack_vectors(autorisk.load(model_directory).embed(config)).any()

    write_json(encoder_directory / "config.json", encoder_config | {"model_type": "custom"})
    with pytest.raises(InputError, match="without remote code"):
        autorisk.train(config, tmp_path / "custom", NO_ENCODER_OVERRIDES)
    (encoder_directory / "model.safetensors").rename(encoder_directory / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickled weights are never loaded"):
        autorisk.train(config, tmp_path / "pickled", NO_ENCODER_OVERRIDES)
    assert not marker_path.exists()


def test_vectorizer_uses_configured_device(tiny_bert, tmp_path, monkeypatch):
    requested_devices = []
    monkeypatch.setattr(pretrained, "select_device", lambda name: requested_devices.append(name) or "cpu")
    config = make_text_config(make_messages(), tiny_bert)
    run = autorisk.train(config, tmp_path / "run", [*NO_ENCODER_OVERRIDES, "train.device=cpu"])
    run.embed(sources={"s": make_messages().assign(text="never seen before")})
    assert requested_devices == ["cpu", "cpu"]


def test_errors_name_missing_requirement(tmp_path, monkeypatch):
    messages = make_messages()
    with pytest.raises(InputError, match=r"no config\.json in .*absent; set it to"):
        autorisk.check(make_text_config(messages, tmp_path / "absent"))
    with pytest.raises(InputError, match="give a text field `pretrained`"):
        autorisk.check(make_source_config(messages, {"text": "text"}), NO_ENCODER_OVERRIDES)
    with pytest.raises(InputError, match="`adapt` needs `pretrained`"):
        autorisk.check(make_source_config(messages, {"text": {"kind": "text", "adapt": {}}}))
    monkeypatch.setattr(language_model, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install '\.\[text\]'"):
        autorisk.train(make_text_config(messages, MINILM), tmp_path / "run")


def test_check_downloads_pinned_revision(tiny_bert):
    commit = language_model.locate_model(MINILM).name
    autorisk.check(make_text_config(make_messages(), MINILM, revision=commit))
    with pytest.raises(InputError, match="check the name and `revision`"):
        autorisk.check(make_text_config(make_messages(), MINILM, revision="no-such-tag"))
    with pytest.raises(InputError, match="`revision` is for a model on the Hub"):
        autorisk.check(make_text_config(make_messages(), tiny_bert, revision=commit))


def test_train_reports_unreachable_hub_in_one_line(tmp_path):
    make_messages().to_csv(tmp_path / "rows.csv")
    (tmp_path / "c.yaml").write_text(json.dumps(make_text_config("rows.csv", MINILM)))
    with socket.socket() as bound_socket:  # It does not listen, so connections are refused.
        bound_socket.bind(("127.0.0.1", 0))
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{bound_socket.getsockname()[1]}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "NO_PROXY": "127.0.0.1",
        }
        result = run_cli("train", tmp_path / "c.yaml", "--out", tmp_path / "run", env=environment)
    assert result.returncode == 2
    assert len(result.stderr.splitlines()) == 1
    assert "HF_ENDPOINT" in result.stderr
