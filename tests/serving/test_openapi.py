import hypothesis
import jsonschema
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.serving.conftest import FEATURES

CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
ROUTES = ["/embed", "/score", "/score/batch"]


@pytest.fixture(scope="module")
def document(client):
    return client.get("/openapi.json").json()


@pytest.fixture(scope="module")
def schema(document):
    return schemathesis.openapi.from_dict(document)


def test_document_describes_served_model(document, bodies):
    request_schema = document["components"]["schemas"]["ScoreRequest"]
    assert set(request_schema["required"]) == {"events", "as_of", "features"}
    assert set(request_schema["properties"]["features"]["required"]) == set(FEATURES)
    jsonschema.validate(bodies[0], request_schema)
    for events in ({"smss": []}, {"sms": [{"body": 1}]}, {"transactions": [{"amount": True}]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(bodies[0] | {"events": events}, request_schema)


@pytest.mark.parametrize("route", ROUTES)
def test_successful_response_matches_document(client, schema, bodies, route):
    body = bodies[0] | {"id": "a", "reasons": 2}
    body = {"requests": [body, {}]} if route == "/score/batch" else body
    case = schema[route]["POST"].Case(body=body, media_type="application/json")
    assert case.call_and_validate(str(client.base_url), checks=CHECKS).status_code == 200


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
@pytest.mark.parametrize("route", ROUTES)
def test_generated_requests_match_document(client, schema, route, mode):
    @hypothesis.settings(
        max_examples=12, derandomize=True, database=None, deadline=None, suppress_health_check=hypothesis.HealthCheck
    )
    @hypothesis.given(schema[route]["POST"].as_strategy(generation_mode=mode))
    def send_request(case):
        if mode == schemathesis.GenerationMode.POSITIVE and route != "/score/batch":
            case.body["as_of"] = "2024-06-01"  # a random string would be rejected before most of the body is read
        case.call_and_validate(str(client.base_url), checks=CHECKS)

    send_request()
