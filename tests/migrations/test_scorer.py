import json

import numpy as np
import pytest

from autorisk.migrations.scorer import migrate_evaluation_record, migrate_scorer_arrays


@pytest.mark.parametrize(("stored_models", "is_regression"), [(["tree"], False), ({"number": ["tree"]}, True)])
def test_migrate_scorer_arrays_unwraps_tree_models(stored_models, is_regression):
    stored = {
        "stack.bias": np.zeros(1),
        "vectors_forest.0.columns": np.arange(3),
        "vectors_forest.0.text": np.frombuffer(json.dumps(stored_models).encode(), np.uint8),
    }
    migrated = migrate_scorer_arrays(stored, 3)
    assert set(migrated) == {
        "stack.bias",
        "vectors_forest.0.feature_indices",
        "vectors_forest.0.fill_values",
        "vectors_forest.0.missing_indicators",
        "vectors_forest.0.models_json",
        "vectors_forest.0.is_regression",
    }
    assert json.loads(migrated["vectors_forest.0.models_json"].tobytes()) == ["tree"]
    assert migrated["vectors_forest.0.is_regression"].item() == is_regression


def test_migrate_evaluation_record_is_idempotent():
    stored = {"fitted_on": {"labels": "a", "inputs": "b", "finetuned": None}, "shipped": "tfidf", "verdict": []}
    expected = {
        "training_digests": {"labels_digest": "a", "inputs_digest": "b", "finetuned_fingerprint": None},
        "selected_method": "tfidf",
        "verdict": [],
    }
    assert migrate_evaluation_record(stored) == expected
    assert migrate_evaluation_record(expected) == expected
