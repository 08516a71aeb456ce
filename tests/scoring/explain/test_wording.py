import numpy as np
import pytest

from autorisk import InputError
from autorisk.features.aggregates import FeatureUnit
from autorisk.scoring.explain.wording import format_value, load_wording


def test_load_wording_rejects_unknown_placeholder():
    with pytest.raises(InputError, match=r"has \{amount\}"):
        load_wording({"debt": "You owe {amount}"})


@pytest.mark.parametrize(
    ("value", "unit", "expected"),
    [
        (np.nan, FeatureUnit.NUMBER, "missing"),
        (-0.0, FeatureUnit.NUMBER, "0"),
        (0.012345, FeatureUnit.NUMBER, "0.0123"),
        (12345.6, FeatureUnit.NUMBER, "12,346"),
        (0.256, FeatureUnit.SHARE, "26%"),
        (0.004, FeatureUnit.SHARE, "0.40%"),
        (0, FeatureUnit.DAYS, "0 days"),
        (1, FeatureUnit.DAYS, "1 day"),
        (0.25, FeatureUnit.DAYS, "6 hours"),
        (0.5 / 86_400, FeatureUnit.DAYS, "0.5 seconds"),
    ],
)
def test_format_value_by_unit(value, unit, expected):
    assert format_value(value, unit) == expected
