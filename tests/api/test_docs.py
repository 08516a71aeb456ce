"""Run the manual's commands and snippets in order, in one working directory, with tiny models."""

import json
import re
import shlex
from contextlib import chdir, nullcontext
from pathlib import Path

import httpx
import jsonschema
import pandas as pd
import pytest
import typer.main
import yaml
from jupyter_client import KernelManager
from typer.testing import CliRunner

import autorisk
from autorisk.cli import app
from autorisk.config import load_config
from autorisk.model.settings import resolve_tasks
from benchmarks import demo
from docs import reference
from tests.fixtures.builders import (
    TINY_OVERRIDES,
    make_source_config,
)
from tests.fixtures.processes import start_server

ROOT = Path(__file__).parents[2]
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [TUTORIAL, *sorted(set(ROOT.glob("docs/*.md")) - {TUTORIAL}), ROOT / "README.md"]
FAST_ARGUMENTS = {"train": [*TINY_OVERRIDES, "train.accumulate=1"], "finetune": ["--max-steps", "1"]}
VALIDATOR = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/config.schema.json").read_text()))


def read_code_blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())


def run_command_line(line):
    name, *arguments = shlex.split(line.partition(" > ")[0], comments=True)[1:]
    if "RUN" in arguments or name == "serve":  # placeholders, or never terminates: only parse the arguments
        typer.main.get_command(app).commands[name].make_context(name, arguments)
        return
    if name == "synth":
        arguments += ["--users", "150" if "lender" in arguments else "30"]
    if "applist_bert" in line:
        arguments.append("model.embedding=16")
    result = CliRunner().invoke(app, [name, *arguments, *FAST_ARGUMENTS.get(name, [])], catch_exceptions=False)
    assert result.exit_code == 0 or (name, result.exit_code) == ("monitor", 1), result.output  # 1 is an alert
    if " > " in line:
        Path(line.partition(" > ")[2]).write_text(result.stdout)
    if name == "init":
        autorisk.check(line.partition(" > ")[2])


@pytest.mark.integration
def test_manual_commands_snippets_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    executed_lines = set()
    with chdir(tmp_path):
        for language, text in (block for page in PAGES[:-1] for block in read_code_blocks(page)):
            if language == "sh":
                for line in re.findall(r"(?m)^autorisk .*", text.replace("\\\n", "")):
                    if line not in executed_lines:  # several pages start with the same command
                        run_command_line(line)
                        executed_lines.add(line)
            elif language == "python" and "spark" not in text and "notebook" not in text:  # tested separately
                exec(text, {"autorisk": autorisk})
            elif text.startswith("# config.yaml"):
                Path("config.yaml").write_text(text)
    [request] = [
        json.loads(text) for language, text in read_code_blocks(ROOT / "docs/serving.md") if language == "json"
    ]
    with start_server(tmp_path / "runs/lender") as (url, _):
        response = httpx.post(f"{url}/score", json=request, trust_env=False, timeout=60).json()
    assert len(executed_lines) > 15
    assert response["events"] == 1
    assert "reasons" in response


@pytest.mark.integration
def test_tutorial_snippet_renders_in_notebook(synthetic_config_path, tmp_path):
    (tmp_path / "lender").symlink_to(synthetic_config_path.parent)
    [snippet] = [text for language, text in read_code_blocks(TUTORIAL) if language == "python"]
    kernel = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    messages = []
    kernel.start_kernel(cwd=tmp_path)
    client = kernel.blocking_client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        for code in (snippet, "profile", "evaluation", "autorisk.similar(run, 1)"):
            reply = client.execute_interactive(code, timeout=300, output_hook=messages.append)["content"]
            assert reply["status"] == "ok", reply["evalue"]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    html_outputs = [
        message["content"]["data"]["text/html"] for message in messages if message["msg_type"] == "execute_result"
    ]
    for page, expected_text in zip(
        html_outputs, ["target default", "AUC over aggregates", "Nearest to 1"], strict=True
    ):
        assert expected_text in page


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings], anchor


def test_config_reference_up_to_date():
    assert (ROOT / "docs/config.md").read_text() == reference.render_config_page(), "run `make docs`"
    assert (ROOT / "docs/config.schema.json").read_text() == reference.render_json_schema(), "run `make docs`"


def test_schema_accepts_recipes_rejects_unknown_key():
    examples = [
        text for page in PAGES for language, text in read_code_blocks(page) if language == "yaml" and "sources:" in text
    ]
    for text in [*examples, *(path.read_text() for path in ROOT.glob("configs/*.yaml"))]:
        config = json.loads(json.dumps(yaml.safe_load(text.replace("5e-4", "5.0e-4")), default=str))
        VALIDATOR.validate(config)
        assert not VALIDATOR.is_valid(config | {"train": {"max_step": 1}})


@pytest.mark.parametrize(
    ("settings", "is_valid"),
    [
        ("model: {blocks: 1, kernel: 3, readout_dropout: 0}", True),
        ("model: {encoder: bert, heads: 4, pooling: cls}", True),
        ("model: {encoder: gru, heads: 4}", False),
        ("model: {block: 1}", False),
        ("model: {blocks: 0}", False),
        ("tasks: {mlm: {share: 0.2}, quick_thought: 0.5, forecast: auto}", True),
        ("tasks: {forecast: {weight: 2, cut_offs: 4}}", True),
        ("tasks: {mlm: {cut_offs: 4}}", False),
        ("tasks: {mlm: -1}", False),
        ("tasks: {mlm: always}", False),
    ],
)
def test_schema_matches_plugin_validation(settings, is_valid):
    config = make_source_config("events.csv", time="time") | yaml.safe_load(settings)
    assert VALIDATOR.is_valid(config) == is_valid
    with nullcontext() if is_valid else pytest.raises(autorisk.InputError):
        resolve_tasks(load_config(config))


def test_schema_allows_third_party_settings():
    settings = {"model": {"encoder": "third_party", "depth": 2}, "tasks": {"wait": {"weight": 0.5, "bins": 8}}}
    VALIDATOR.validate(make_source_config("events.csv") | settings)


@pytest.mark.parametrize("recipe", ["published", "applist_bert", "fraud"])  # other tests train the other synthetic ones
def test_check_accepts_recipe(synthetic_config_path, tmp_path, recipe):
    text = (ROOT / f"configs/{recipe}.yaml").read_text().replace("../data/synthetic", str(synthetic_config_path.parent))
    (tmp_path / "recipe.yaml").write_text(text)
    [target] = autorisk.check(tmp_path / "recipe.yaml").samples.targets
    assert list(target.training_counts) == ["0", "1"]
    assert target.held_out_count > 0


def test_demo_samples_point_in_time():
    rows = [
        *[("halves", "01-15", 7), ("halves", "02-10", 60), ("halves", "03-31 12:00", 40), ("halves", "04-01", 49)],
        *[("stays", "03-01", 100), ("stays", "05-31 23:00", 50), ("stops", "02-01", 5), ("stops", "06-01", 99)],
        *[("gone", "01-31", 10), ("new", "04-01", 10)],
    ]
    purchases = pd.DataFrame(rows, columns=["household_id", "day", "sales_value"]).rename_axis("basket_id")
    purchases["transaction_timestamp"] = pd.to_datetime("2017-" + purchases.day, format="ISO8601")
    april, may = (demo.build_samples(purchases.reset_index(), pd.Timestamp(f"2017-{month}-01")) for month in (4, 5))
    values = april.set_index("household_id")[["days_since_visit", "visits_3mo", "spend_1mo", "spend_3mo", "halves"]]
    assert values.T.to_dict("list") == {
        "halves": [0, 3, 40, 107, 1],
        "stays": [31, 1, 100, 100, 0],
        "stops": [59, 1, 0, 5, 1],
    }
    assert len(may) == 3 and may.halves.isna().all()
