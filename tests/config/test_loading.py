import pandas as pd
import pytest

import autorisk
from autorisk import InputError
from autorisk.config import load_config

SOURCE = "sources:\n  s: {path: e.csv, user: u, time: t, fields: {k: category}}\n"
SAMPLES = SOURCE + "samples: {path: l.csv, user: u, %s}\n"


def write_config(directory, text):
    path = directory / "c.yaml"
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SOURCE + "modle: {}", "unknown key 'modle'; did you mean 'model'"),
        (SOURCE + "train: {max_step: 1}", "train: unknown key 'max_step'; did you mean 'max_steps'"),
        (SOURCE + "train: {seed: 1, seed: 2}", "line 3: key 'seed' is given twice"),
        (SOURCE + "model: {attention: blok}", "model.attention: found 'blok'"),
        (SOURCE + "model: {encoder: brt}", "model.encoder.*did you mean 'bert'"),
        (SOURCE + "model: {hiden: 64}", "unknown key 'hiden'; did you mean 'hidden'"),
        (SOURCE + "model: {slots: 4}", "`slots` needs `attention: fixed`"),
        (SOURCE + "model: {encoder: gru, kernel: 3}", "'kernel'.*does not apply to encoder 'gru'"),
        (SOURCE + "model: {encoder: conv, heads: 4}", "'heads'.*does not apply to encoder 'conv'"),
        (SOURCE + "model: {hidden: 18, heads: 4}", "a multiple of `heads`"),
        (SOURCE + "model: {pooling: cls}", "'cls' needs `encoder: bert`"),
        (SOURCE + "model: {pooling: mean}\ntasks: {forecast: 1}", "tasks.forecast: needs `pooling: cutoff`"),
        (SOURCE + "model: {encoder: gru, pooling: cutoff}", "'cutoff' needs `encoder: autorisk`"),
        (SOURCE.replace("time: t, ", "") + "model: {pooling: cutoff}", "needs an ordered source with `time`"),
        (SOURCE + "tasks: {mlm: -1}", "tasks.mlm.*greater than or equal to 0"),
        (SOURCE + "tasks: {mlm: {shar: 0.2}}", "tasks.mlm.*did you mean 'share'"),
        (SOURCE + "tasks: {mlm: 0}", "no task has a weight"),
        (SOURCE + "tasks: {quickthought: 1}", "did you mean 'quick_thought'"),
        (SOURCE + "split: {}", "either `oot_from` or `column`"),
        (SOURCE.replace("category", "categroy"), "sources.s.fields.k.*did you mean 'category'"),
        (SOURCE.replace("category", "{kind: category, min_cont: 2}"), "did you mean 'min_count'"),
        (SOURCE.replace("user: u, ", ""), "sources.s.user: is required"),
        (SOURCE.replace("time: t", "time: t, lookback: 1 year"), "such as 365d"),
        (SOURCE.replace("time: t", "timezone: Europe/Prag"), "did you mean 'Europe/Prague'"),
        (SOURCE.replace("time: t, ", "") + "split: {oot_from: 2024-01-01}", "cannot be cut.*static: true"),
        (SAMPLES % "targets: [k]", "'k' is a target, so it cannot be an input"),
        (SAMPLES % "protected: [K]", "'K' is protected"),
        (SAMPLES % "targets: [Y], baseline: y", "'Y' is a target and also a feature or the baseline"),
        (SAMPLES % "targets: [y], features: [y]", "'y' is a target and also a feature"),
        ("sources: [", "correct the YAML"),
        ("", "starts with `sources:`"),
    ],
)
def test_check_reports_invalid_config(tmp_path, text, message):
    (tmp_path / "e.csv").write_text("u,t,k\n1,2024-01-01,a\n")
    with pytest.raises(InputError, match=message):
        autorisk.check(write_config(tmp_path, text))


def test_load_config_keeps_yaml_scalars_as_strings(tmp_path):
    text = (
        SOURCE.replace("{k: category}", "{no: category, on: amount}, where: {branch: [007, NO]}") + "train: {lr: 1e-3}"
    )
    config = load_config(write_config(tmp_path, text))
    assert list(config.sources["s"].fields) == ["no", "on"]
    assert config.sources["s"].where == {"branch": ["007", "NO"]}
    assert config.train.lr == 0.001
    assert config.sources["s"].path == str(tmp_path / "e.csv")


def test_load_config_applies_overrides(tmp_path):
    overrides = ["train.max_steps=5", "tasks.mlm=0", "sources.s.fields.k.min_count=9", "split=null"]
    config = load_config(write_config(tmp_path, SOURCE + "split: {oot_from: 2024-01-01}"), overrides)
    assert config.train.max_steps == 5
    assert config.split is None
    assert config.tasks == {"mlm": 0, "quick_thought": 1, "forecast": "auto"}
    assert config.sources["s"].fields["k"].model_extra == {"min_count": "9"}


def test_load_config_preserves_input_mapping():
    settings = {"sources": {"s": {"path": pd.DataFrame({"u": [1]}), "user": "u", "fields": {"k": "category"}}}}
    assert load_config(settings, ["model.hidden=64"]).sources["s"].path is settings["sources"]["s"]["path"]
    assert list(settings) == ["sources"]


def test_load_config_expands_yaml_aliases(tmp_path):
    text = "sources:\n a: &a {path: a, user: u, fields: {k: text}}\n b: {<<: *a, user: v}"
    assert load_config(write_config(tmp_path, text)).sources["b"].fields["k"].kind == "text"
