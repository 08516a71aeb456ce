import httpx
import pytest

from tests.fixtures.builders import convert_to_records
from tests.fixtures.processes import start_server

FEATURES = ["income", "bureau_score", "bureau_inquiries", "current_score"]


def build_request_bodies(sources, loans):
    """Return the body of POST /score for each of the synthetic `loans`."""
    return [
        {
            "as_of": loan["applied_at"],
            "events": {
                name: convert_to_records(rows[rows.account_id == loan["account_id"]]) for name, rows in sources.items()
            },
            "features": {name: loan[name] for name in FEATURES},
        }
        for loan in convert_to_records(loans)
    ]


@pytest.fixture(scope="package")
def audit_log_path(tmp_path_factory):
    return tmp_path_factory.mktemp("audit") / "audit.jsonl"


@pytest.fixture(scope="package")
def client(synthetic_run, audit_log_path):
    options = ["--method", "everything", "--max-body-mb", "1", "--max-events", "5000", "--audit-log", audit_log_path]
    with start_server(synthetic_run.path, *options) as (url, process):
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
            yield client
        process.terminate()
        assert process.communicate() == ("", ""), "requests must not be logged"


@pytest.fixture(scope="package")
def bodies(synthetic_tables):
    sources, loans = synthetic_tables
    return build_request_bodies(sources, loans[:8])
