import numpy as np
import pandas as pd
import pytest

import autorisk
from autorisk import InputError
from autorisk.artifacts.model_directory import load_table_config
from autorisk.config import load_config
from tests.fixtures.builders import TINY_OVERRIDES, make_source_config, stack_vectors

EVENTS = pd.DataFrame({"user": np.arange(200) // 5, "app": np.arange(200) % 7})


@pytest.mark.integration
def test_model_directory_joins_public_lookup(tmp_path):
    catalogue_path = tmp_path / "catalogue.csv"
    pd.DataFrame({"app": range(7), "genre": list("aabbccd"), "unused": "secret"}).to_csv(catalogue_path, index=False)
    join = {"path": str(catalogue_path), "key": "app", "public": True}
    run = autorisk.train(make_source_config(EVENTS, {"genre": "category"}, join=join), tmp_path / "run", TINY_OVERRIDES)
    expected = stack_vectors(run.embed())
    model_directory = run.model_directory.rename(tmp_path / "moved")
    catalogue_path.unlink()

    content = load_table_config(model_directory).model_dump()
    content["sources"]["s"]["path"] = EVENTS
    np.testing.assert_array_equal(stack_vectors(autorisk.load(model_directory).embed(content)), expected)
    assert list(pd.read_parquet(model_directory / "lookup.0.parquet")) == ["app", "genre"]
    assert str(tmp_path) not in (model_directory / "card.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("key", ["user", "phone"])
def test_load_config_rejects_public_lookup_of_people(key):
    join = {"path": EVENTS, "key": key, "public": True}
    with pytest.raises(InputError, match="identifies people"):
        load_config(make_source_config(EVENTS, {"app": "category"}, join=join))
