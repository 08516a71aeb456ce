import numpy as np
import pandas as pd
import pytest

import autorisk
from autorisk import InputError
from autorisk.scoring.results import ResultBuilder, ScoreOptions
from autorisk.serving.handler import RequestHandler
from autorisk.serving.request import ScoringRequest
from tests.fixtures.builders import TINY_OVERRIDES, make_source_config, stack_vectors, train_labeled_run


@pytest.mark.integration
def test_embed_uses_formats_inferred_in_training(tmp_path):
    lines = [f"{n % 9};25/04/2024;1.234,5{n};[{n % 3}]" for n in range(36)] + [
        "9;03/04/2024;1.234;[1]",
        "10;03/04/2024;1;",
    ]
    (tmp_path / "e.csv").write_text("\n".join(["user;time;amount;apps", *lines]))
    join = {"path": pd.DataFrame({"user": range(11), "tier": list("ababababbab")}), "key": "user"}
    fields = {"amount": "amount", "apps": "category", "tier": "category"}
    run = autorisk.train(
        make_source_config(tmp_path / "e.csv", fields, time="time", join=join), tmp_path / "run", TINY_OVERRIDES
    )
    batch = run.embed().to_pandas().set_index("user")
    handler = RequestHandler(run)
    for user, amount, apps in (("9", "1.234", [1]), ("10", "1", None)):
        row = {"time": "03/04/2024", "amount": amount, "apps": apps}
        response = handler.embed(ScoringRequest(events={"s": [row | {"user": user}]}))
        np.testing.assert_allclose(response["vector"], batch.vector[user], atol=1e-4)
    (tmp_path / "few.csv").write_text("user,time,amount,apps\n9,03/04/2024,1.234,[1]")
    np.testing.assert_allclose(
        stack_vectors(run.embed(sources={"s": tmp_path / "few.csv"}))[0], batch.vector["9"], atol=1e-4
    )
    with pytest.raises(InputError, match="has no 'user', which this model looks up"):
        handler.embed(ScoringRequest(events={"s": [row]}))


@pytest.mark.integration
def test_score_uses_decimal_mark_of_training(tmp_path):
    incomes = ["1.234", *(f"{1 + n % 2}.{n:03},5" for n in range(1, 60))]
    samples = pd.DataFrame({"user": [f"u{n}" for n in range(60)], "y": [0, 1] * 30, "income": incomes})
    run = train_labeled_run(tmp_path, samples, features=["income"])
    expected = run.score(method="features")["probability"][0].as_py()
    builder = ResultBuilder(run, ScoreOptions(method="features").get_repository(run).load(), ScoreOptions())
    responses = [
        RequestHandler(run).score(ScoringRequest(events={}, features={"income": income}), builder)
        for income in ("1.234", 1.234)
    ]
    assert responses[0]["probability"] == pytest.approx(expected) != responses[1]["probability"]
    samples[:1].to_csv(tmp_path / "one.csv", index=False)
    assert run.score(method="features", samples=tmp_path / "one.csv")["probability"][0].as_py() == pytest.approx(
        expected
    )
