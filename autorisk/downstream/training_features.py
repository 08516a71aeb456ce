"""The feature matrices of a run's own samples."""

import numpy as np

from autorisk.downstream.constraints import ScorerConstraints, drop_excluded_features, drop_non_monotone_aggregates
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.estimators.ensembles import MatrixName, MethodCatalog, build_method_catalog
from autorisk.features.aggregates import AggregateTransformer
from autorisk.features.user_features import fit_user_features, read_user_features
from autorisk.scoring.feature_matrices import FeatureMatrixCache


class TrainingFeatures(FeatureMatrixCache):
    """Feature matrices whose encoders and aggregates are fitted on the samples that are not held out.

    Attributes:
        user_columns: How each column of the user's baseline and features is encoded, by role.
        decimal_marks: The decimal marks that were inferred for those columns.
        constraints: The `scorer` section of the config, resolved against the columns.
    """

    def __init__(self, labeled: LabeledDataset) -> None:
        training_mask = ~labeled.held_out_mask
        self._labeled = labeled
        all_user_columns = fit_user_features(labeled.config, training_mask)
        self.user_columns = drop_excluded_features(all_user_columns, labeled.config.scorer.exclude)
        matrices, self.decimal_marks = read_user_features(labeled.samples_config, self.user_columns, {})
        aggregates = AggregateTransformer.fit(labeled.dataset, training_mask)
        aggregates = drop_non_monotone_aggregates(aggregates, labeled.config.scorer.monotone)
        feature_names = all_user_columns.get(MatrixName.FEATURES, {})
        self.constraints = ScorerConstraints.resolve(
            labeled.config.scorer, aggregates, self.user_columns, feature_names
        )
        super().__init__(labeled.artifacts, labeled.dataset, matrices, aggregates)

    def get_user_matrices(self) -> list[np.ndarray]:
        """Return the matrix of each role in `user_columns`."""
        return [self[role] for role in self.user_columns]

    def build_method_catalog(self, has_finetuned: bool) -> MethodCatalog:
        """List the methods that these inputs and their constraints allow."""
        return build_method_catalog(self.user_columns, has_finetuned, self.constraints.named_inputs_only)

    def _compute_embeddings(self) -> tuple[np.ndarray, np.ndarray]:
        return self._labeled.embeddings, self._labeled.event_counts
