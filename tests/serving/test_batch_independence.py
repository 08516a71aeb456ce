"""A score depends on that applicant's data alone. tests/spark checks the same batches on Spark."""

import pytest

from tests.fixtures.mixed_batches import SCORE_OPTIONS, assert_same_score, make_mixed_batch
from tests.serving.conftest import build_request_bodies


@pytest.mark.parametrize("seed", range(4))
def test_score_is_independent_of_batch(synthetic_run, synthetic_tables, client, tmp_path, seed):
    alone, mixed = make_mixed_batch(synthetic_tables, seed)
    expected = synthetic_run.score(sources=alone.sources, samples=alone.loans, **SCORE_OPTIONS).to_pandas()

    scores = synthetic_run.score(sources=mixed.sources, samples=mixed.loans, **SCORE_OPTIONS)
    assert_same_score(scores.to_pandas(), expected)

    paths = {name: tmp_path / f"{name}.parquet" for name in mixed.sources} | {"transactions": tmp_path / "events.csv"}
    for name, path in paths.items():
        write_table = mixed.sources[name].to_csv if path.suffix == ".csv" else mixed.sources[name].to_parquet
        write_table(path, index=False)
    mixed.loans.to_csv(tmp_path / "loans.csv", index=False)
    scores = synthetic_run.score(sources=paths, samples=tmp_path / "loans.csv", **SCORE_OPTIONS)
    assert_same_score(scores.to_pandas(), expected)

    requests = build_request_bodies(*mixed)
    index = mixed.loans.loan_id.tolist().index(alone.loans.loan_id[0])
    single_result = client.post("/score?reasons=2", json=requests[index]).json()
    batch_result = client.post("/score/batch?reasons=2", json={"requests": requests}).json()["results"][index]
    assert batch_result["unknown"] == single_result["unknown"]
    for result in (single_result, batch_result):
        assert result["probability"] == pytest.approx(expected.probability[0], abs=1e-5)
        assert "; ".join(result["flags"]) == expected["flags"][0]
        reasons = expected.loc[0, ["reason_1", "reason_2"]].dropna().tolist()
        assert [reason["reason"] for reason in result["reasons"]] == reasons
