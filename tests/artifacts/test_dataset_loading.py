import pytest

import autorisk
from autorisk import InputError
from tests.fixtures.builders import TINY_OVERRIDES, make_random_events, make_source_config

pytestmark = pytest.mark.integration


def make_zoned_events():
    events = make_random_events()
    return events.assign(time=events.time.dt.tz_localize("Asia/Shanghai"))


def test_embed_rejects_naive_cutoff_for_zoned_events(tmp_path):
    run = autorisk.train(make_source_config(make_zoned_events(), time="time"), tmp_path / "run", TINY_OVERRIDES)
    with pytest.raises(InputError, match="add its offset"):
        run.embed(as_of="2024-03-01 12:00")


def test_embed_rejects_different_timestamp_kind(tmp_path):
    run = autorisk.train(make_source_config(make_random_events(), time="time"), tmp_path / "run", TINY_OVERRIDES)
    with pytest.raises(InputError, match="trained on times without a zone"):
        run.embed(sources={"s": make_zoned_events()})


def test_embed_rejects_cutoff_for_source_without_time(tmp_path):
    run = autorisk.train(make_source_config(make_random_events()), tmp_path / "run", TINY_OVERRIDES)
    with pytest.raises(InputError, match="static: true"):
        run.embed(as_of="2024-01-01")
