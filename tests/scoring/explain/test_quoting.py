import numpy as np
import pytest

from autorisk.features.aggregates import AggregateColumn, FeatureUnit
from autorisk.scoring.explain.quoting import NO_INDEX, ColumnSelector
from autorisk.scoring.explain.surrogate import Explainer

KEYS = ["share[soup]", "share[tea]", "share[late]", "distinct", "concentration"]
VALUES = ["soup", "tea", "late", None, None]


def select_column(effects, values=(0.5, 0.5, 0.5, 0.5, 0.5), code_effect=None, subword_fields=()):
    """Return the key of the quoted column of one field, whose reference values are all 0."""
    columns = [
        AggregateColumn(key, "s", "s.kind", None, key, FeatureUnit.SHARE, False, key=key, value=value)
        for key, value in zip(KEYS, VALUES, strict=True)
    ]
    zeros = np.zeros(len(KEYS))
    explainer = Explainer(zeros[:, None], np.ones(1), zeros, zeros, zeros[None], np.ones((1, len(KEYS))))
    selector = ColumnSelector(explainer, columns, np.zeros(len(KEYS), int), subword_fields)
    output_effects = np.array([[code_effect or sum(effects)]])
    adverse, quoted = selector.select_columns(np.array([values]), np.array([effects]), output_effects, 0)
    assert adverse.item() != NO_INDEX
    return None if quoted.item() == NO_INDEX else KEYS[quoted.item()]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"effects": [0.1, 0.1, 0.9, 0.1, 0]}, "share[late]"),
        ({"effects": [0.3, 0.25, 0.25, 0.1, 0]}, "distinct"),
        ({"effects": [0.3, 0, 0, 0, 0], "code_effect": 2}, "distinct"),
        ({"effects": [0, 0, 0, 0.1, 0.9]}, "distinct"),
        ({"effects": [0, 0, 0.9, 0, 0], "values": [0, 0, 1.25, 0, 0]}, None),
        ({"effects": [0, 0, 0.9, 0, 0], "values": [0, 0, 0.5, 0, 0], "subword_fields": ["s.kind"]}, None),
    ],
    ids=["dominant_value", "diffuse_values", "unexplained_effect", "technical", "share_above_one", "subword"],
)
def test_select_columns_quotes_plain_or_dominant_column(arguments, expected):
    assert select_column(**arguments) == expected
