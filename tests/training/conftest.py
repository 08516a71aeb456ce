import json

import pytest

from tests.fixtures.builders import ALL_FIELDS, make_random_events, make_source_config


@pytest.fixture
def config_path(tmp_path):
    """A config file for random events in events.csv beside it."""
    make_random_events().to_csv(tmp_path / "events.csv", index=False)
    path = tmp_path / "config.yaml"
    path.write_text(json.dumps(make_source_config("events.csv", ALL_FIELDS, time="time")))
    return path
