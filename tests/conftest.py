import pandas as pd
import pytest

import autorisk
from tests.fixtures.builders import TINY_OVERRIDES
from tests.fixtures.portfolio import loan_portfolio  # noqa: F401
from tests.fixtures.s3 import s3_bucket, s3_endpoint  # noqa: F401

INTEGRATION_FIXTURE_NAMES = {"synthetic_run", "loan_portfolio", "s3_endpoint"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Add the marker `integration` to the tests that depend on a trained run or a server."""
    for item in items:
        if INTEGRATION_FIXTURE_NAMES.intersection(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.integration)


@pytest.fixture(scope="session")
def synthetic_config_path(tmp_path_factory):
    """The config of a synthetic dataset of 150 users."""
    return autorisk.synth(tmp_path_factory.mktemp("lender") / "data", users=150)


@pytest.fixture(scope="session")
def synthetic_tables(synthetic_config_path):
    """The synthetic sources as DataFrames by name, and the loans."""
    filenames = {"transactions": "transactions.parquet", "sms": "sms.parquet", "applist": "apps.parquet"}
    sources = {name: pd.read_parquet(synthetic_config_path.with_name(filename)) for name, filename in filenames.items()}
    return sources, pd.read_csv(synthetic_config_path.with_name("loans.csv"))


@pytest.fixture(scope="session")
def synthetic_run(synthetic_config_path, tmp_path_factory):
    """A tiny run that is trained on the synthetic dataset."""
    return autorisk.train(synthetic_config_path, tmp_path_factory.mktemp("runs") / "lender", TINY_OVERRIDES)
