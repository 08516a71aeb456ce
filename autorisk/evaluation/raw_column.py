"""Use one column of the samples as a predictor, calibrated on the test rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow.compute as pc
from scipy.special import ndtri
from scipy.stats import rankdata
from sklearn.linear_model import LinearRegression, LogisticRegression

from autorisk.data.labels import Labels
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.evaluation.bootstrap import PairedBootstrap
from autorisk.features.user_features import (
    ColumnSpec,
    fit_column_specs,
    is_numeric,
    read_column_matrix,
    read_raw_text,
    restore_numeric_codes,
)

_CALIBRATION_L2_PENALTY = 0.01
_MAX_CALIBRATION_ITERATIONS = 500


@dataclass(frozen=True)
class RawColumn:
    """One of the user's columns, encoded with the special codes that occur in the test rows.

    Attributes:
        matrix: Shape [sample_count, width]. A numeric column has its value and then one indicator for each special
            code. A categorical column has the alphabetical rank of its value.
        spec: The encoding of the column.
        test_indices: Indices of the test rows among all samples.
    """

    matrix: np.ndarray
    spec: ColumnSpec
    test_indices: np.ndarray

    @classmethod
    def read(cls, labeled: LabeledDataset, name: str, test_indices: np.ndarray) -> Self:
        """Read column `name` with a new encoding: the training rows may lack some of its codes, or all its values."""
        test_mask = np.isin(np.arange(len(labeled)), test_indices)
        spec = fit_column_specs(labeled.samples_config, [name], test_mask)[name]
        if is_numeric(spec):
            matrix, _ = read_column_matrix(labeled.samples_config, {name: spec}, {})
            return cls(matrix, spec, test_indices)
        # Grades such as A1 to D5 sort alphabetically. One fitted rate for each grade would overfit the test rows.
        [texts] = read_raw_text(labeled.samples_config, [name])
        ranks = pc.rank(pc.utf8_lower(texts), tiebreaker="dense").to_numpy()
        return cls(np.where(texts.is_null().to_numpy(), np.nan, ranks)[:, None], spec, test_indices)

    @property
    def is_numeric(self) -> bool:
        """Whether the column holds numbers rather than categories."""
        return is_numeric(self.spec)

    @property
    def values(self) -> np.ndarray:
        """The number or rank of each sample; NaN if it is missing or a special code."""
        return self.matrix[:, 0]

    def iter_predictions(self, labels: Labels, bootstrap: PairedBootstrap) -> Iterator[np.ndarray]:
        """Yield predictions of shape [sample_count, output_count], one for each interpretation of the column.

        The calibration is fitted on the test rows, whose labels `bootstrap` holds. It has few parameters, and its
        bias is in favor of the column.
        """
        design_matrices = [np.column_stack([_build_rank_features(self.values, labels), self.matrix[:, 1:]])]
        if self.matrix.shape[1] > 1:  # A value that was detected as a special code may be an ordinary number.
            design_matrices.append(_build_rank_features(restore_numeric_codes(self.matrix, self.spec), labels))
        for x in design_matrices:
            predictions = np.zeros((len(x), labels.output_count))
            if labels.is_regression:
                regressor = LinearRegression().fit(x[self.test_indices], bootstrap.y, bootstrap.weights)
                predictions[:, 0] = regressor.predict(x)
            else:
                classifier = LogisticRegression(alpha=_CALIBRATION_L2_PENALTY, max_iter=_MAX_CALIBRATION_ITERATIONS)
                classifier.fit(x[self.test_indices], bootstrap.y, bootstrap.weights)
                predictions[:, classifier.classes_] = classifier.predict_proba(x)
            yield predictions


def _build_rank_features(values: np.ndarray, labels: Labels) -> np.ndarray:
    """Return the normal scores (rank-based inverse normal transform) of `values`, and a missing-value indicator.

    For a numeric target the column may be a prediction or only a ranking, so the raw values and a cubic polynomial of
    the normal scores are included.
    """
    is_missing = np.isnan(values)
    normal_scores = ndtri(rankdata(values, nan_policy="omit") / (1 + (~is_missing).sum()))
    terms = [values, normal_scores, normal_scores**2, normal_scores**3] if labels.is_regression else [normal_scores]
    return np.column_stack([*np.where(is_missing, 0, terms), is_missing])
