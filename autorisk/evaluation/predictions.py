"""Out-of-sample predictions of one target: the input of every analysis in this package."""

from dataclasses import dataclass

import numpy as np

AGGREGATES_METHOD = "aggregates"
BASELINE_METHOD = "baseline"
FEATURES_METHOD = "features"


@dataclass(frozen=True)
class TargetPredictions:
    """The test rows of one target, with the predictions of every method.

    Arrays have one entry for each test row, unless their description says otherwise.

    Attributes:
        classes: Class names. Of two, the second is the positive class. Empty for a numeric target.
        reference_method: The method to beat: the user's baseline score, else their features, else the aggregates.
        selected_method: The method that `score` uses. It is selected without the labels of the test rows.
        by_method: Probabilities, shape [row_count, class_count], or numeric predictions, shape [row_count, 1].
        sample_indices: Index of each test row among all samples.
        y: Indices into `classes`, or the values of a numeric target.
        weights: The values of `samples.weight`, or 1.
        clusters: The user or group, which is the unit of the bootstrap.
        is_returning: Whether the user has an earlier sample.
        reference_for_all_samples: The reference's predictions, shape [sample_count, output_count]. They are out of
            fold on training rows, and NaN for samples that have none.
        exposure: The values of `samples.exposure`, if configured.
        baseline_scores: The raw values of a numeric `samples.baseline`; NaN if missing or a special code.
    """

    classes: list[str]
    reference_method: str
    selected_method: str
    by_method: dict[str, np.ndarray]
    sample_indices: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    clusters: np.ndarray
    is_returning: np.ndarray
    reference_for_all_samples: np.ndarray
    exposure: np.ndarray | None = None
    baseline_scores: np.ndarray | None = None

    @property
    def reference(self) -> np.ndarray:
        """The predictions of the reference method."""
        return self.by_method[self.reference_method]

    @property
    def selected(self) -> np.ndarray:
        """The predictions of the selected method."""
        return self.by_method[self.selected_method]

    @property
    def row_count(self) -> int:
        """The number of test rows."""
        return len(self.y)

    @property
    def is_regression(self) -> bool:
        """Whether the target is numeric."""
        return not self.classes

    @property
    def is_binary(self) -> bool:
        """Whether the target has exactly two classes."""
        return len(self.classes) == 2

    @property
    def is_multiclass(self) -> bool:
        """Whether the target has more than two classes."""
        return len(self.classes) > 2

    @property
    def primary_metric(self) -> str:
        """The name of the metric that the verdict uses."""
        return "r2" if self.is_regression else "auc"

    @property
    def has_user_reference(self) -> bool:
        """Whether the reference is the user's own score or features, rather than aggregates of the events."""
        return self.reference_method != AGGREGATES_METHOD
