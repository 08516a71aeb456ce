"""The commands `similar` and `analogy`."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from rich.console import Console

import autorisk
from tests.fixtures.builders import ALL_FIELDS, TINY_OVERRIDES, make_random_events, make_source_config, stack_vectors

pytestmark = pytest.mark.integration

NOTE_WITH_CONTROL_CHARACTERS = "[bold]x[/] \x1b[2J\x9b\u202e"


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    """Eight users with two samples each, of which the latest comes first, and one user without events."""
    directory = tmp_path_factory.mktemp("search")
    events = make_random_events(user_count=8, events_per_user=20)
    events.loc[len(events)] = ["u0", pd.Timestamp("2024-07-30 10:15"), "seen", 1234.56, NOTE_WITH_CONTROL_CHARACTERS]
    events.loc[len(events)] = ["u0", pd.Timestamp("2024-08-02"), "future", 1.0, "future"]
    events.to_parquet(directory / "events.parquet")
    users = [f"u{index}" for index in range(8)]
    samples = pd.DataFrame({"user": [*users, "nobody", *users], "as_of": ["2024-08-01"] * 9 + ["2024-05-01"] * 8})
    samples.rename_axis("id").to_csv(directory / "samples.csv")
    config = make_source_config(str(directory / "events.parquet"), ALL_FIELDS, time="time")
    config["samples"] = {"path": str(directory / "samples.csv"), "user": "user", "as_of": "as_of", "id": "id"}
    return autorisk.train(config, directory / "run", TINY_OVERRIDES)


@pytest.fixture
def run(trained_run, tmp_path):
    """A copy of the run and its input files, which a test may modify."""
    shutil.copytree(trained_run.path.parent, tmp_path / "copy")
    config_path = tmp_path / "copy/run/config.json"
    config_path.write_text(config_path.read_text().replace(str(trained_run.path.parent), str(tmp_path / "copy")))
    return autorisk.load(config_path.parent)


def test_search_ranks_latest_samples_by_cosine_similarity(run):
    latest_samples = run.embed()[:9]
    vectors = stack_vectors(latest_samples)
    users = latest_samples["user"].to_pylist()
    for result, query, query_rows in [
        (autorisk.similar(run.path, "u2", k=100), vectors[2], {2}),
        (autorisk.analogy(run, "u0", "u1", "u2", k=100), vectors[0] - vectors[1] + vectors[2], {0, 1, 2}),
    ]:
        similarities = vectors @ query / np.linalg.norm(query) / np.linalg.norm(vectors, axis=1).clip(1e-30)
        assert json.loads(json.dumps(result.as_json())) == [
            {
                "user": users[row],
                "similarity": pytest.approx(similarities[row], abs=1e-4),
                "id": str(row),
                "as_of": "2024-08-01T00:00:00",
            }
            for row in np.argsort(-similarities)
            if row not in query_rows
        ]
    assert len(autorisk.similar(run, "u2", k=3).ranking) == 3


def test_analogy_displays_escaped_values_before_cutoff(run):
    result = autorisk.analogy(run, "u0", "u1", "u2")
    top_users = [match.user for match in result.ranking[:2]]
    assert [history.user for history in result.histories] == ["u0", "u1", "u2", *top_users]
    console = Console(file=io.StringIO(), width=250)
    console.print(result)
    output = console.file.getvalue()
    for value in ("2024-07-30 10:15", "seen", "1,234.56", r"[bold]x[/] \x1b[2J\x9b\u202e", "你好 世界"):
        assert value in output
    assert "future" not in output
    assert not set(output) & set("\x1b\x9b\u202e")


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (lambda run: autorisk.analogy(run, "u0", "u99", "u2"), "B: 'u99' is not in the run's samples"),
        (lambda run: autorisk.similar(run, "\udcff"), "is not in the run's samples"),
        (lambda run: autorisk.similar(run, "nobody"), "has no events before"),
        (lambda run: autorisk.similar(run, "u0", k=0), "k: found 0"),
        (lambda run: autorisk.similar(run.model_directory, "u0"), "pass the run directory"),
    ],
)
def test_search_rejects_invalid_query(run, search, message):
    with pytest.raises(autorisk.InputError, match=message):
        search(run)


def test_index_cache_invalidation(run, caplog):
    caplog.set_level("INFO", "autorisk")

    def is_rebuilt_by_search():
        caplog.clear()
        autorisk.similar(run, "u1")
        return "Embedding" in caplog.text

    model_files = sorted(run.model_directory.iterdir())
    assert is_rebuilt_by_search()
    assert not is_rebuilt_by_search()
    assert sorted(run.model_directory.iterdir()) == model_files

    (run.path / "index/units.npy").write_bytes(b"")
    assert is_rebuilt_by_search()

    run.fingerprint = "another"
    assert is_rebuilt_by_search()

    samples_path = run.path.parent / "samples.csv"
    samples_path.write_text(samples_path.read_text().replace("2024-08-01", "2024-07-01"))
    assert is_rebuilt_by_search()

    events_path = run.path.parent / "events.parquet"
    events = pd.read_parquet(events_path)
    copied_events = events[events.user == "u1"].assign(user="u5")
    pd.concat([events[events.user != "u5"], copied_events]).to_parquet(events_path)
    top_match = autorisk.similar(run, "u1").ranking[0]
    assert top_match.user == "u5"
    assert top_match.similarity == pytest.approx(1, abs=1e-4)
