import numpy as np
import pandas as pd
import pytest

from autorisk import InputError
from autorisk.config import load_config
from autorisk.data.samples import read_samples
from autorisk.features.user_features import resolve_feature_names
from tests.data.builders import make_samples_config
from tests.fixtures.builders import make_source_config


def test_compute_clusters_links_samples_by_user_or_group():
    table = pd.DataFrame({"user": list("aabcde"), "home": ["x", "y", "y", None, None, "z"]})
    samples = {"path": table, "user": "user", "group": "home"}
    config = load_config(make_source_config("events.csv") | {"samples": samples})
    assert pd.factorize(read_samples(config.samples).compute_clusters())[0].tolist() == [0, 0, 0, 1, 2, 3]


@pytest.mark.parametrize("rows", [slice(1, 3), np.array([1, 2])], ids=["slice", "indices"])
def test_select_subsets_every_column(rows):
    columns = {"n": list("pqr"), "at": ["2024-01-01", "2024-01-02", "2024-01-03"], "w": [1, 2, 3], "g": list("xyz")}
    config = make_samples_config(columns | {"test": [0, 0, 1]}, id="n", as_of="at", weight="w", group="g")
    samples = read_samples(config.samples, "test")
    selected = samples.select(rows)
    assert selected.user_ids.to_pylist() == ["1", "2"]
    assert selected.sample_ids.to_pylist() == ["q", "r"]
    assert selected.as_of.tolist() == samples.as_of[1:].tolist()
    assert selected.timestamp_kind == samples.timestamp_kind
    assert selected.split_mask.tolist() == [False, True]
    assert selected.weights.tolist() == [2, 3]
    assert selected.groups.to_pylist() == ["y", "z"]


def test_read_samples_rejects_zero_weight():
    with pytest.raises(InputError, match="row 2: column 'w' has '0', and a weight must be above 0"):
        read_samples(make_samples_config({"w": [1, 0]}, weight="w").samples)


def test_get_weights_rejects_missing_required_weight():
    samples = read_samples(make_samples_config({"w": [2, None]}, weight="w").samples)
    assert samples.get_weights(np.array([True, False])).tolist() == [2, 1]
    with pytest.raises(InputError, match="empty for a labelled sample of user '1'"):
        samples.get_weights(np.array([True, True]))


def test_feature_names_exclude_weight_and_group():
    with pytest.raises(InputError, match="'w' is the `weight` and also a feature"):
        make_samples_config({"w": [1]}, weight="w", features=["w"])
    config = make_samples_config({"w": [1], "g": [1], "x": [1]}, weight="w", group="g", features="*")
    assert resolve_feature_names(config) == ["x"]


def test_feature_glob_excludes_keys_targets_and_protected_columns():
    columns = {name: [1] for name in ["b_score", "b_default", "b_sex", "b_old", "b_closed", "Income"]}
    target = {"name": "b_default", "known_at": "b_closed"}
    config = make_samples_config(columns, targets=[target], features=["*"], protected=["b_sex"], baseline="b_old")
    assert resolve_feature_names(config) == ["b_score", "Income"]
    with pytest.raises(InputError, match="'b_default' is a target"):
        resolve_feature_names(make_samples_config(columns, targets=[target], features=["B_Default"]))
    with pytest.raises(InputError, match="no usable column matches 'incme'; did you mean 'Income'"):
        resolve_feature_names(make_samples_config(columns, features=["incme"]))
