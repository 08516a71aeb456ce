from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import autorisk
from autorisk import InputError
from autorisk.data.labels import TaskType, read_labels, read_outcomes
from autorisk.data.samples import read_samples
from tests.data.builders import make_samples_config
from tests.fixtures.builders import make_random_events, make_source_config, parse_timestamp


def read_table_labels(columns, target="y", oot_from=None, **sample_keys):
    config = make_samples_config(columns, targets=[target], **sample_keys)
    samples = config.samples
    return read_labels(config, samples.targets[0], read_samples(samples), oot_from and parse_timestamp(oot_from))


@pytest.mark.parametrize(
    "values",
    [[1, 1, 0, None], [True, True, False, None], ["1.0", "TRUE", "false", ""], ["Yes", "yes", "No", "NULL"]],
)
def test_read_labels_maps_true_spellings_to_positive(values):
    labels = read_table_labels({"y": values})
    assert labels.class_indices.tolist() == [1, 1, 0, -1]
    assert labels.task_type == TaskType.BINARY


def test_read_labels_ignores_case_and_makes_rarer_sex_positive():
    values = ["Female", "female", "male", "male", "MALE", "unknown"]
    labels = read_table_labels({"y": values}, {"name": "y", "missing": "Unknown"})
    assert labels.classes == ["male", "female"]
    assert labels.class_indices.tolist() == [1, 1, 0, 0, 0, -1]


def test_read_labels_binarizes_by_positive_values():
    labels = read_table_labels({"y": ["A", "B", "D", None]}, {"name": "y", "positive": ["b", "D"]})
    assert labels.class_indices.tolist() == [0, 1, 1, -1]


@pytest.mark.parametrize("missing_marker", ["NA", ".", "-", "#N/A", "?"])
@pytest.mark.parametrize("target", ["y", {"name": "y", "positive": 1}])
def test_read_labels_treats_missing_markers_as_unlabeled(missing_marker, target):
    assert read_table_labels({"y": ["0", "1", missing_marker]}, target).class_indices.tolist() == [0, 1, -1]


@pytest.mark.parametrize(
    ("bad", "good"),
    [
        ("bad", "good"),
        ("Charged Off", "Fully Paid"),
        ("default", "non_default"),
        ("unpaid", "paid"),
        (Decimal("1.0000000000"), Decimal("0.0000000000")),
        ("1.0000000000", "0.0000000000"),
    ],
)
def test_read_labels_makes_majority_bad_outcome_positive(bad, good):
    assert read_table_labels({"y": [bad, bad, bad, good]}).class_indices.tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("columns", "target", "message"),
    [
        ({"y": ["A", "A", "B"]}, "y", "ambiguous which is the bad"),
        ({"y": [1, 1, 2]}, "y", "ambiguous which is the bad"),
        ({"is_good": [1, 1, 0]}, "is_good", "set `positive: 0`"),
        ({"y": ["0", "1", "pending"]}, "y", "'pending' beside yes and no"),
        ({"y": ["0", "1", "pending"]}, {"name": "y", "positive": 1}, "'pending' beside yes and no"),
        ({"y": [0, 1, -1]}, "y", "3 different numbers"),
        ({"y": ["0", "$12.50", "$1,300"]}, "y", "3 different numbers"),
        ({"y": np.arange(200) / 7}, "y", "200 different numbers"),
    ],
)
def test_read_labels_rejects_ambiguous_target(columns, target, message):
    with pytest.raises(InputError, match=message):
        read_table_labels(columns, target)


def test_read_labels_reads_numbers_as_classes():
    labels = read_table_labels({"y": [0, 2, 1]}, {"name": "y", "kind": "classes"})
    assert labels.classes == ["0", "1", "2"]
    assert labels.task_type == TaskType.MULTICLASS


def test_read_labels_reads_regression_target():
    labels = read_table_labels({"y": ["$1,200.50", "0", ".", "-1"]}, {"name": "y", "kind": "number", "missing": -1})
    assert labels.task_type == TaskType.REGRESSION
    assert labels.classes == []
    assert labels.output_count == 1
    assert labels.training_mask.tolist() == [True, True, False, False]
    np.testing.assert_equal(labels.y, [1200.5, 0, np.nan, np.nan])


@pytest.mark.parametrize("maturity", [{"horizon": "30d"}, {"known_at": "closed"}])
def test_read_labels_excludes_immature_labels_from_training(maturity):
    columns = {
        "y": [0, 1, 1, 0],
        "at": ["2024-01-01", "2024-06-01", "2024-06-02", "2024-07-01"],
        "closed": ["2024-02-01", "2024-06-30", "2024-07-01", "2024-08-01"],
    }
    labels = read_table_labels(columns, {"name": "y", **maturity}, "2024-07-01", as_of="at")
    assert labels.training_mask.tolist() == [True, True, False, False]
    assert labels.immature_count == 1


def test_read_labels_counts_classes_absent_from_training():
    columns = {"y": ["a", "b", "c", "d", None], "at": ["2024-01-01"] * 3 + ["2024-08-01"] * 2}
    labels = read_table_labels(columns, oot_from="2024-07-01", as_of="at")
    assert labels.class_indices.tolist() == [0, 1, 2, -1, -1]
    assert labels.unknown_class_count == 1


def test_read_outcomes_uses_scorer_classes_and_mature_labels():
    columns = {"y": ["TRUE", "true", "false"], "at": ["2024-01-01", "2024-02-01", "2200-01-01"]}
    config = make_samples_config(columns, targets=[{"name": "y", "horizon": "1y"}, "absent"], as_of="at")
    samples = read_samples(config.samples)
    assert read_outcomes(config, None, samples, "y", ["0", "1"]).class_indices.tolist() == [1, 1, -1]
    assert read_outcomes(config, None, samples, "absent", ["0", "1"]) is None


def test_check_counts_labels_and_rejects_invalid_feature_before_training(tmp_path):
    loans = pd.DataFrame({"user": [f"u{index}" for index in range(60)], "y": [0, 0, 1] * 20, "income": "7.5"})
    loans["late"] = loans.index >= 45
    samples = {"path": loans, "user": "user", "targets": ["y"], "features": ["income"]}
    config = make_source_config(make_random_events()) | {"samples": samples, "split": {"column": "late"}}
    [target] = autorisk.check(config).samples.targets
    assert target.training_counts == {"0": 30, "1": 15}
    assert target.held_out_count == 15

    loans.loc[4, "income"] = "seven"
    message = "row 5: column 'income' has 'seven'"
    with pytest.raises(InputError, match=message):
        autorisk.check(config)
    with pytest.raises(InputError, match=message):
        autorisk.train(config, tmp_path / "run")


@pytest.mark.parametrize(("timezone", "is_mature"), [("UTC", True), ("Asia/Tokyo", False)])
def test_horizon_counts_months_in_timezone_of_source(timezone, is_mature):
    # In Tokyo the last `as_of` is on 1 May, so its month ends on 31 May UTC. In UTC, it ends on 30 May.
    as_of = ["2024-01-01T00:00Z", "2024-01-01T00:00Z", "2024-04-30T15:00Z"]
    config = make_samples_config({"y": [0, 1, 1], "at": as_of}, as_of="at", targets=[{"name": "y", "horizon": "1mo"}])
    config.sources["s"].timezone = timezone
    labels = read_labels(config, config.samples.targets[0], read_samples(config.samples), parse_timestamp("2024-05-31"))
    assert labels.training_mask[-1] == is_mature
