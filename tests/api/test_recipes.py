from importlib.resources import files

import pytest

import autorisk
from autorisk.config import load_config
from tests.fixtures.builders import (
    TINY_OVERRIDES,
)


@pytest.mark.parametrize(
    "recipe", [path for path in files("autorisk.configs").iterdir() if path.name.endswith(".yaml")]
)
def test_load_config_accepts_bundled_recipe(recipe):
    assert load_config(recipe).sources


@pytest.mark.integration
@pytest.mark.parametrize("recipe", ["transactions", "applist", "sms"])
def test_train_accepts_single_source_recipe(synthetic_config_path, tmp_path, recipe):
    run = autorisk.train(synthetic_config_path.with_name(f"{recipe}.yaml"), tmp_path / "run", TINY_OVERRIDES)
    assert min(run.embed()["events"].to_pylist()) > 0
