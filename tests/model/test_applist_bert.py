"""The applist_bert config: BERT on static lists of installed apps."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
lazy from transformers import BertConfig, ElectraConfig, ElectraForMaskedLM
lazy from transformers.models.bert.modeling_bert import BertEncoder

import autorisk
from autorisk import InputError
from autorisk.config import load_config
from autorisk.data.dataset import DataSelection
from autorisk.model.inputs.collate import iter_sample_batches
from autorisk.model.network import Network
from autorisk.model.settings import resolve_model_settings
from autorisk.tasks.mlm import Mlm
from autorisk.training.checkpoint import Checkpoint
from autorisk.training.runtime import Runtime
from autorisk.training.samplers.window import WindowSampler
from tests.fixtures.builders import make_source_config, stack_vectors
from tests.fixtures.stores import build_test_store

SMALL_MODEL_OVERRIDES = [
    "model.hidden=16",
    "model.embedding=8",
    "model.blocks=1",
    "train.accumulate=2",
    "train.max_steps=2",
    "train.precision=fp32",
]
SPLIT_COLUMN_OVERRIDES = ["split.oot_from=null", "split.column=is_oot", "samples.as_of=null"]
APP_NAME_OVERRIDES = ["sources.launches.fields.app.column=app_name"]
IGNORED_LABEL = -100


@pytest.fixture(scope="module")
def config_path(synthetic_config_path):
    return synthetic_config_path.with_name("applist_bert.yaml")


@pytest.fixture(scope="module")
def rows(synthetic_config_path):
    return pd.read_parquet(synthetic_config_path.with_name("launches.parquet"))


def load_config_with_rows(config_path, rows, directory, *overrides):
    rows.to_parquet(directory / "rows.parquet")
    path_overrides = [f"{table}.path={directory / 'rows.parquet'}" for table in ("sources.launches", "samples")]
    return load_config(config_path, [*path_overrides, *overrides])


def convert_to_electra_state(network, mlm):
    """Map the weights to ELECTRA's generator, which is BERT with narrower embeddings.

    [MASK] and [CLS] become the last two rows of its embedding table.
    """
    encoder = network.encoder
    source = network.sources[0]
    cls_embedding = network.readout.token - source.source_embedding
    table = torch.cat([source.fields[0].weight, source.mask_embeddings, cls_embedding[None]])
    state = {
        "electra.embeddings.word_embeddings.weight": table,
        "electra.embeddings.position_embeddings.weight": encoder.position_embeddings.weight,
        "electra.embeddings.token_type_embeddings.weight": source.source_embedding[None],
        "generator_lm_head.weight": table,
        "generator_lm_head.bias": torch.cat([source.fields[0].bias, torch.full((2,), -torch.inf)]),
    }
    modules = {
        "electra.embeddings.LayerNorm": encoder.norm,
        "electra.embeddings_project": encoder.hidden_projection,
        "generator_predictions.dense": mlm.head[0],
        "generator_predictions.LayerNorm": mlm.head[2],
    }
    for index, layer in enumerate(encoder.layers):
        prefix = f"electra.encoder.layer.{index}"
        modules |= {
            f"{prefix}.attention.output.dense": layer.output_projection,
            f"{prefix}.attention.output.LayerNorm": layer.attention_norm,
            f"{prefix}.intermediate.dense": layer.feed_forward[0],
            f"{prefix}.output.dense": layer.feed_forward[2],
            f"{prefix}.output.LayerNorm": layer.output_norm,
        }
        for name, fused_parameter in layer.qkv.named_parameters():
            for projection, parameter in zip(("query", "key", "value"), fused_parameter.chunk(3), strict=True):
                state[f"{prefix}.attention.self.{projection}.{name}"] = parameter
    for prefix, module in modules.items():
        state |= dict(module.named_parameters(prefix))
    return state


def create_electra(vocabulary_size):
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
    embedding_sizes = {"embedding_size": 128, "max_position_embeddings": 513, "type_vocab_size": 1}
    model = ElectraForMaskedLM(ElectraConfig(vocab_size=vocabulary_size, **embedding_sizes, **sizes))
    model.electra.encoder = BertEncoder(BertConfig(**sizes, attn_implementation="sdpa"))
    return model.eval()


@torch.no_grad()
def test_bert_matches_hugging_face(config_path, tmp_path):
    rng = np.random.default_rng(0)
    lengths = [1, 7, 32, 33, 70, 0]
    app_lists = pd.DataFrame(
        {"user": range(6), "kind": [rng.integers(400, size=size) for size in (*lengths[:-1], 900)]}
    )
    store = build_test_store(make_source_config(app_lists, {"kind": {"kind": "category", "min_count": 1}}), tmp_path)
    [batch] = iter_sample_batches(store, np.array([0, 1, 2, 3, 4, -1]), np.ones(6, np.int64), 512, 128)
    batch = Mlm(8).prepare(batch, rng)
    [source] = batch.sources
    [targets] = batch.targets["mlm"]
    token_count = store.schema[0].fields[0].plugin.tokens
    assert token_count > 256, "a smaller vocabulary has a full softmax even without `mlm_head: bert`"

    torch.manual_seed(0)
    settings = resolve_model_settings(load_config(config_path))
    network = Network(store.schema, settings).eval()
    mlm = Mlm.for_model(settings)
    for parameter in [*network.parameters(), *mlm.parameters()]:
        parameter += 0.03 * torch.randn_like(parameter)  # Makes the biases non-zero and the attention non-uniform.
    electra = create_electra(token_count + 2)
    electra.load_state_dict(convert_to_electra_state(network, mlm))

    def pad_sequences(values, first_value, padding_value):
        sequences = [torch.cat([torch.tensor([first_value]), sequence]) for sequence in values.split(lengths)]
        return torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=padding_value)

    field = source.fields[0]
    input_ids = pad_sequences(field.codes.values.long().masked_fill(field.mask, token_count), token_count + 1, -1)
    labels = torch.full_like(source.slot, IGNORED_LABEL)
    labels[torch.searchsorted(source.slot, targets.slots)] = targets.codes[0].values.long()
    inputs = {"input_ids": input_ids.clamp(min=0), "attention_mask": input_ids >= 0}
    expected_states = electra.electra(**inputs).last_hidden_state
    expected_loss = electra(**inputs, labels=pad_sequences(labels, IGNORED_LABEL, IGNORED_LABEL)).loss

    encoded = network(batch)
    actual = [encoded.vectors, encoded.events[source.slot], mlm(batch, encoded, network.compute_field_losses)["loss"]]
    expected = [expected_states[:, 0], expected_states[:, 1:][input_ids[:, 1:] >= 0], expected_loss]
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_sampler_draws_64_complete_training_lists(config_path, rows, tmp_path):
    config = load_config(config_path)
    store = build_test_store(config, tmp_path)
    batch = WindowSampler(store, np.flatnonzero(store.training_event_counts), config, [Mlm(8)], stream=0)[0]
    account_ids = [int(store.user_ids[user_index].as_py()) for user_index in batch.user.tolist()]
    sampled_rows = rows.set_index("account_id").loc[account_ids]
    assert len(set(account_ids)) == 64
    assert not sampled_rows.is_oot.any()
    assert batch.length.tolist() == sampled_rows.app_name.map(len).tolist()


@pytest.mark.integration
@pytest.mark.parametrize(
    ("overrides", "app_column"),
    [
        ([], "app_name_encoded"),
        ([*SPLIT_COLUMN_OVERRIDES, *APP_NAME_OVERRIDES, "sources.launches.fields.app.personal=false"], "app_name"),
    ],
    ids=["ids with date split", "names with column split"],
)
def test_config_runs_all_commands(config_path, rows, tmp_path, overrides, app_column):
    def append_to_held_out_lists(column, app):
        return [[*apps, app] if is_oot else list(apps) for apps, is_oot in zip(rows[column], rows.is_oot, strict=True)]

    rows = rows.assign(
        app_name_encoded=append_to_held_out_lists("app_name_encoded", 999),
        app_name=append_to_held_out_lists("app_name", "new"),
    )
    config = load_config_with_rows(config_path, rows, tmp_path, *SMALL_MODEL_OVERRIDES, *overrides)
    autorisk.check(config)
    run = autorisk.train(config, tmp_path / "run")

    apps = rows.explode(app_column)
    apps["app"] = apps[app_column].astype(str)
    counts = apps[~apps.is_oot].groupby("app").account_id.agg(["nunique", "size"]).query("nunique >= 5")
    vocabulary = run.schema[0].fields[0].state["values"]
    assert set(vocabulary) == set(counts.index)
    assert counts["size"][vocabulary].is_monotonic_decreasing
    unk_rates = (~apps.app.isin(vocabulary)).groupby(apps.is_oot).mean().tolist()
    assert [run.summary[key]["launches.app"] for key in ("unk_rate", "held_out_unk_rate")] == pytest.approx(unk_rates)

    embeddings = run.embed()
    assert embeddings["events"].to_pylist() == rows.app_name.map(len).tolist()
    assert stack_vectors(embeddings).shape == (len(rows), 16)
    assert autorisk.finetune(run, "default", max_steps=2)["steps"] == 2
    autorisk.evaluate(run)
    metrics = json.loads((run.path / "metrics.json").read_text())
    assert any("finetuned" in row["method"] and row["split"] == "oot" for row in metrics)
    scores = run.score("default", method="finetuned").to_pandas()
    assert scores.probability.between(0, 1).all()
    assert (scores.trained_on == ~rows.is_oot).all()


@pytest.mark.integration
def test_cls_gradient_reaches_token_embeddings(config_path, tmp_path):
    run = autorisk.train(config_path, tmp_path / "run", [*SMALL_MODEL_OVERRIDES, "train.max_steps=0"])
    with run.open_dataset(DataSelection()) as dataset:
        batch = next(iter_sample_batches(dataset.store, dataset.user_indices, dataset.samples.cutoff_times, 512, 8))
    run.model(batch)[0, 0].backward()
    updated_tokens = run.model.network.sources[0].fields[0].weight.grad.abs().sum(1).nonzero()[:, 0]
    assert updated_tokens.tolist() == batch.sources[0].fields[0].codes.values[: batch.length[0]].unique().tolist()


def test_check_rejects_time_column_hiding_all_lists(config_path):
    with pytest.raises(InputError, match=r"none would see any event.*include_as_of: true"):
        autorisk.check(config_path, ["sources.launches.static=false", "sources.launches.time=applied_at"])


def test_check_rejects_static_lists_with_multiple_dates(config_path, rows, tmp_path):
    duplicated_rows = pd.concat([rows, rows[2:3].assign(applied_at=pd.Timestamp("2025-01-01"))])
    with pytest.raises(InputError, match=r"user '3' has rows .* 'applied_at'"):
        autorisk.check(load_config_with_rows(config_path, duplicated_rows, tmp_path))


def train_until_checkpoint(config, run_directory, monkeypatch, before_save=lambda trainer: None):
    save = Checkpoint.save

    def save_and_interrupt(checkpoint, trainer, *arguments):
        before_save(trainer)
        save(checkpoint, trainer, *arguments)
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Checkpoint, "save", save_and_interrupt)
        autorisk.train(config, run_directory)


@pytest.mark.integration
def test_fp16_resume_restores_loss_scale_and_clips_gradients(config_path, tmp_path, monkeypatch):
    monkeypatch.setattr(Runtime, "select", lambda *_: Runtime("cpu", "fp16", False))  # Slow on a CPU, but correct.
    overrides = [*SMALL_MODEL_OVERRIDES, "tasks.mlm=100", "train.checkpoint_seconds=0", "train.batch_users=4"]
    config = load_config(config_path, overrides)
    train_until_checkpoint(config, tmp_path / "run", monkeypatch, lambda trainer: trainer.precision.scaler.update(2.0))
    gradient_norms = []

    def record_gradient_norm(optimizer, *_):
        gradients = [parameter.grad for group in optimizer.param_groups for parameter in group["params"]]
        assert optimizer.grad_scale is None, "the optimizer would unscale the gradients a second time"
        gradient_norms.append(float(torch.nn.utils.get_total_norm(gradients)))

    with register_optimizer_step_pre_hook(record_gradient_norm):
        autorisk.train(config, tmp_path / "run")
    assert gradient_norms == [pytest.approx(1, abs=1e-3)], "these gradients overflow at the initial loss scale"


@pytest.mark.integration
def test_resume_with_changed_data_logs_restart(config_path, rows, tmp_path, monkeypatch, caplog):
    overrides = [*SMALL_MODEL_OVERRIDES, "train.checkpoint_seconds=0"]
    config = load_config_with_rows(config_path, rows, tmp_path, *overrides)
    train_until_checkpoint(config, tmp_path / "run", monkeypatch)
    autorisk.train(load_config_with_rows(config_path, rows[1:], tmp_path, *overrides), tmp_path / "run")
    assert "data changed since the checkpoint of step 1" in caplog.text
