import json
import os
import shutil
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

import autorisk
from autorisk import InputError
from tests.fixtures.builders import (
    TINY_OVERRIDES,
    convert_to_records,
    make_random_events,
    make_source_config,
    stack_vectors,
)
from tests.fixtures.processes import start_server
from tests.serving.conftest import FEATURES

TOKEN = "a token of enough length"


def test_concurrent_responses_match_batch_results(client, synthetic_run, bodies):
    def post_all(route):
        with ThreadPoolExecutor(4) as pool:
            return pd.DataFrame(pool.map(lambda body: client.post(route, json=body).raise_for_status().json(), bodies))

    vectors = post_all("/embed")
    scores = post_all("/score")
    np.testing.assert_allclose(np.stack(vectors.vector), stack_vectors(synthetic_run.embed())[:8], atol=1e-4)
    expected = synthetic_run.score(method="everything").to_pandas()[:8]
    scores["flags"] = scores["flags"].str.join("; ").astype(expected["flags"].dtype)
    pd.testing.assert_frame_equal(scores.drop(columns="unknown"), expected[scores.columns.drop("unknown")], atol=1e-4)


def test_response_reports_unknown_rates(client, bodies):
    rows = bodies[0]["events"]["transactions"]
    request_rows = [row | {"channel": "pigeon"} for row in rows[:5]] + rows[5:20]
    for route in ("/embed", "/score"):
        response = client.post(route, json=bodies[0] | {"events": {"transactions": request_rows}}).json()
        assert response["unknown"] == {"transactions.channel": 0.25}


def test_response_flags_out_of_range_input(client, bodies):
    in_cents = [row | {"amount": row["amount"] * 100} for row in bodies[0]["events"]["transactions"]]
    body = bodies[0] | {"events": bodies[0]["events"] | {"transactions": in_cents}}
    for route in ("/embed", "/score"):
        assert "transactions.amount: too large" in client.post(route, json=body).json()["flags"]
        assert "transactions.amount: too large" not in client.post(route, json=bodies[0]).json()["flags"]


def test_score_reasons_match_batch_results(client, synthetic_run, synthetic_tables, bodies):
    [row] = synthetic_run.score(method="everything", samples=synthetic_tables[1][:1], reasons=2).to_pylist()
    reasons = client.post("/score", json=bodies[0] | {"reasons": 2}).json()["reasons"]
    assert [reason["reason"] for reason in reasons] == [row["reason_1"], row["reason_2"]]
    assert reasons[0]["effect"] == pytest.approx(row["reason_1_effect"], abs=1e-3)


def test_embed_parses_formatted_values_without_user_column(client, bodies):
    rows = [
        {key.upper(): row[key] for key in row if key != "account_id"} for row in bodies[0]["events"]["transactions"]
    ]
    rows[0]["AMOUNT"] = f"${rows[0]['AMOUNT']:,.2f}"
    body = bodies[0] | {"events": bodies[0]["events"] | {"transactions": rows}}
    assert client.post("/embed", json=body).json() == client.post("/embed", json=bodies[0]).json()


def test_score_accepts_empty_history(client, bodies):
    response = client.post("/score", json=bodies[0] | {"events": {"sms": []}}).json()
    assert response["events"] == 0
    assert 0 < response["probability"] < 1


SMS = {"received_at": "2024-01-01 10:00", "sender": "bank", "body": "a secret"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"as_of": None}, "as_of: is required"),
        ({"as_of": "soon"}, "as_of: found 'soon'"),
        ({"asof": 1}, "did you mean 'as_of'"),
        ({"events": []}, "events: found []"),
        ({"events": {"smss": []}}, "did you mean 'sms'"),
        ({"events": {"sms": [3]}}, "events.sms.0: found 3"),
        ({"events": {"sms": [SMS, SMS | {"received_at": "then"}]}}, "events.sms: row 2: column 'received_at'"),
        ({"events": {"sms": [SMS | {"received_at": "2024-01-01T10:00+08:00"}]}}, "events.sms.time: has times with a"),
        ({"events": {"sms": [SMS | {"body": {"a": 1}}]}}, "column 'body'"),
        ({"events": {"sms": [{"received_at": "2024-01-01", "body": ""}]}}, "no column 'sender'"),
        ({"events": {"sms": [SMS | {"account_id": 1}, SMS | {"account_id": 2}]}}, "'account_id' has several users"),
        ({"events": {"sms": [SMS, SMS | {"Body": ""}]}}, "use one spelling"),
        ({"features": {}}, "features: has no 'current_score'"),
        ({"features": dict.fromkeys(FEATURES, 1) | {"income": "lots"}}, "features: row 1: column 'income'"),
        ({"features": dict.fromkeys(FEATURES, 640)}, "current_score: is 640, and no value in training was over 1"),
        ({"target": "defualt"}, "did you mean 'default'"),
        ({"id": 1.5}, "id"),
        ({"reasons": 99}, "reasons: found 99"),
    ],
)
def test_score_error_names_invalid_field(client, bodies, overrides, message):
    response = client.post("/score", json=bodies[0] | overrides)
    assert response.status_code == 422
    assert message in response.json()["detail"]


@pytest.mark.parametrize(
    ("body", "status"), [(b"{", 400), (b"[" * 10_000, 400), (b"[]", 422), (iter([b" " * 2**19] * 3), 413)]
)
def test_embed_rejects_malformed_body(client, body, status):
    assert client.post("/embed", content=body).status_code == status


def approximate_scores(response):
    scores = {key: pytest.approx(response[key], rel=1e-4) for key in ("probability", "points") if key in response}
    if "reasons" in response:
        scores["reasons"] = [item | {"effect": pytest.approx(item["effect"], abs=1e-3)} for item in response["reasons"]]
    return scores


def test_batch_returns_results_and_errors_in_order(client, bodies):
    requests = [body | {"id": index, "reasons": index % 3} for index, body in enumerate(bodies)]
    requests[2] |= {"as_of": "soon"}
    requests[5] = requests[4] | {"id": "same user", "as_of": "2024-03-01"}
    results = client.post("/score/batch", json={"requests": requests}).raise_for_status().json()["results"]
    assert [result["id"] for result in results] == [0, 1, 2, 3, 4, "same user", 6, 7]
    assert results[2]["status"] == 422
    for request, result in zip(requests, results, strict=True):
        expected = client.post("/score", json=request).json()
        assert result == expected | approximate_scores(expected)


@pytest.mark.parametrize(
    "requests",
    [
        [{}] * 1001,
        [{"as_of": "2024-06-01", "events": {"sms": [{}] * 3000}}] * 2,
        [{"as_of": "2024-06-01", "events": {"sms": [SMS | {"received_at": [SMS["received_at"]] * 5001}]}}],
    ],
    ids=["requests", "rows", "list items"],
)
def test_batch_over_limit_rejected(client, bodies, requests):
    requests = [request | {"features": bodies[0]["features"]} for request in requests]
    assert client.post("/score/batch", json={"requests": requests}).status_code == 413


def test_audit_log_records_decision_without_inputs(client, bodies, audit_log_path):
    client.post("/score", json=bodies[0] | {"id": "loan\n1", "as_of": "soon"})
    response = client.post("/score", json=bodies[0] | {"id": "loan\n1", "reasons": 2}).json()
    records = map(json.loads, audit_log_path.read_text().splitlines())
    [record] = [record for record in records if record["id"] == "loan\n1"]
    assert pd.Timestamp(record.pop("time")).tzname() == "UTC"
    keys = ["id", "method", "fingerprint", "scorer", "probability", "points", "flags"]
    reason_codes = [reason["code"] for reason in response["reasons"]]
    assert record == {key: response[key] for key in keys} | {"target": "default", "reason_codes": reason_codes}


def test_metrics_count_requests_scores_and_flags(client, bodies):
    def read_metrics():
        families = text_string_to_metric_families(client.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return Counter({(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples})

    in_cents = [row | {"amount": row["amount"] * 100} for row in bodies[0]["events"]["transactions"]]
    requests = [bodies[0], bodies[0] | {"events": {"transactions": in_cents}}]
    before = read_metrics()
    results = client.post("/score/batch", json={"requests": requests}).json()["results"]
    client.get("/a secret")
    increase = read_metrics() - before
    assert increase["autorisk_requests_total", "/score/batch", "200"] == 1
    assert increase["autorisk_requests_total", "404", "other"] == 1
    assert increase["autorisk_request_duration_seconds_count", "/score/batch"] == 1
    assert increase["autorisk_flags_total", "default", "transactions.amount: too large"] == 1
    probability_sum = sum(result["probability"] for result in results)
    assert increase["autorisk_probability_sum", "default", "probability"] == pytest.approx(probability_sum)


def test_health_docs_routes_respond(client, synthetic_run):
    assert client.get("/health").json() == {"status": "ok", "ready": True, "fingerprint": synthetic_run.fingerprint}
    assert "swagger" in client.get("/docs").text


def test_embed_rejects_foreign_host_header(client, bodies):
    assert client.post("/embed", json=bodies[0], headers={"host": "example.com"}).status_code == 403


def test_serve_requires_token_for_non_loopback_host(tmp_path, monkeypatch):
    monkeypatch.delenv("AUTORISK_TOKEN", raising=False)
    with pytest.raises(
        InputError, match="needs a bearer token"
    ):  # raised before the run is opened or a socket is bound
        autorisk.serve(tmp_path / "absent", host="0.0.0.0")


def test_serve_model_directory_with_token(client, synthetic_run, bodies, tmp_path):
    model_directory = shutil.copytree(synthetic_run.model_directory, tmp_path / "moved")
    with start_server(model_directory, "--method", "everything", env={**os.environ, "AUTORISK_TOKEN": TOKEN}) as (
        url,
        _,
    ):
        responses = [
            httpx.post(f"{url}/score", json=bodies[0], headers=headers, trust_env=False, timeout=60)
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": f"Bearer {TOKEN}"})
        ]
    assert [response.status_code for response in responses] == [401, 401, 200]
    assert responses[2].json() == client.post("/score", json=bodies[0]).json()


@pytest.mark.integration
def test_embed_applies_lookup_filter_deduplication(tmp_path):
    rows = make_random_events(20)
    rows = pd.concat([rows, rows[::3]]).assign(time=lambda frame: frame.time.dt.floor("7D"))
    source_keys = {"join": {"path": pd.DataFrame({"kind": list("abc"), "group": list("xxy")}), "key": "kind"}}
    source_keys |= {"where": {"note": ["paid rent", "late fee 30"]}, "unique": ["time", "amount"], "time": "time"}
    run = autorisk.train(
        make_source_config(rows, {"group": "category", "amount": "amount"}, **source_keys),
        tmp_path / "run",
        TINY_OVERRIDES,
    )
    user_rows = rows[rows.user == "u0"]
    with start_server(run.path) as (url, _):
        for request_rows in (user_rows, user_rows[user_rows.kind > "c"]):
            response = httpx.post(
                f"{url}/embed", json={"events": {"s": convert_to_records(request_rows)}}, trust_env=False, timeout=60
            )
            batch = run.embed(sources={"s": pd.concat([request_rows, rows[rows.user == "u1"]])})
            np.testing.assert_allclose(response.json()["vector"], stack_vectors(batch)[0], atol=1e-4)


def test_serve_rejects_locked_run(synthetic_run, tmp_path):
    run = autorisk.load(shutil.copytree(synthetic_run.path, tmp_path / "run", ignore=shutil.ignore_patterns("scorers")))
    with run.run_directory.lock(), pytest.raises(InputError, match="another command is writing"):
        autorisk.serve(run, port=0)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_server_without_traceback(synthetic_run, signal_number):
    with start_server(synthetic_run.path, "--method", "everything") as (url, process):
        assert httpx.get(f"{url}/health", trust_env=False, timeout=60).json()["status"] == "ok"
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate(timeout=60)[1]
