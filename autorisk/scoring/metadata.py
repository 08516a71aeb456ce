"""The content of scorer.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from autorisk.config import SamplesConfig
from autorisk.drift.histogram import Histogram
from autorisk.drift.reference import References, references_from_state, references_to_state
from autorisk.features.user_features import DecimalMarks, UserFeatureSpecs, read_user_features


@dataclass(kw_only=True)
class ScorerMetadata:
    """What a scorer predicts, which inputs it reads, and what it was fitted on.

    Attributes:
        target: The name of the target.
        classes: The class names. Empty for a regression target.
        method: The name of the method; never `best`.
        base_estimators: The names of the estimators in the stack.
        user_columns: The columns of the samples table that the scorer reads, by role ("baseline", "features").
        decimal_marks: The decimal marks that were inferred for the user's columns.
        typical_values: For each role, one row of medians and category frequencies of the training samples.
        pretrained_fingerprint: Identifies the model whose embeddings the scorer reads.
        finetuned_fingerprint: Identifies the fine-tuned model that was available, whether or not the stack uses it.
        labels_digest: A hash of the training labels.
        inputs_digest: A hash of the training samples' weights and user columns.
        events_digest: A hash of the training samples' cut-offs and visible events. None below format 4.
        settings_digest: A hash of the config keys that the fit depends on. None below format 4.
        last_as_of: The latest cut-off of a training sample, in microseconds.
        monitored_columns: All the user columns of the run, including those that the scorer does not read.
        feature_references: The training distributions of `monitored_columns`.
        score_histogram: The distribution of the out-of-fold scores.
        training_metric: The AUC of the out-of-fold scores, or their R² for a regression target.
        fingerprint: Identifies the saved scorer. Empty until it is saved.

    A scorer of format 2 has no `inputs_digest`, reference distributions or `training_metric`.
    """

    target: str
    classes: list[str]
    method: str
    base_estimators: list[str]
    user_columns: UserFeatureSpecs
    decimal_marks: DecimalMarks
    typical_values: dict[str, list[float]]
    pretrained_fingerprint: str
    finetuned_fingerprint: str | None
    labels_digest: str
    inputs_digest: str | None
    events_digest: str | None
    settings_digest: str | None
    last_as_of: int | None
    monitored_columns: UserFeatureSpecs
    feature_references: References
    score_histogram: Histogram | None
    training_metric: float | None
    fingerprint: str = ""

    def read_user_matrices(self, samples: SamplesConfig | None, include_text: bool = False) -> dict[str, np.ndarray]:
        """Read the baseline and the features of `samples` with the encoding that the scorer was fitted with.

        Args:
            samples: The table to read.
            include_text: Also return the unparsed values, which reasons quote, under `RAW_TEXT_INPUT`.

        Returns:
            A matrix for each role in `user_columns`.
        """
        matrices, _ = read_user_features(samples, self.user_columns, self.decimal_marks, include_text)
        return matrices

    def to_state(self) -> dict[str, Any]:
        """Return the content of scorer.json. Writing the directory adds `format`, `files` and `fingerprint`."""
        return {
            "target": self.target,
            "classes": self.classes,
            "method": self.method,
            "base_estimators": self.base_estimators,
            "user_columns": self.user_columns,
            "decimal_marks": self.decimal_marks,
            "typical_values": self.typical_values,
            "pretrained_fingerprint": self.pretrained_fingerprint,
            "finetuned_fingerprint": self.finetuned_fingerprint,
            "labels_digest": self.labels_digest,
            "inputs_digest": self.inputs_digest,
            "events_digest": self.events_digest,
            "settings_digest": self.settings_digest,
            "last_as_of": self.last_as_of,
            "monitored_columns": self.monitored_columns,
            "feature_references": references_to_state(self.feature_references),
            "score_histogram": None if self.score_histogram is None else self.score_histogram.to_state(),
            "training_metric": self.training_metric,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Parse the content of a scorer.json of the current format."""
        histogram_state = state["score_histogram"]
        return cls(
            target=state["target"],
            classes=state["classes"],
            method=state["method"],
            base_estimators=state["base_estimators"],
            user_columns=state["user_columns"],
            decimal_marks=state["decimal_marks"],
            typical_values=state["typical_values"],
            pretrained_fingerprint=state["pretrained_fingerprint"],
            finetuned_fingerprint=state["finetuned_fingerprint"],
            labels_digest=state["labels_digest"],
            inputs_digest=state["inputs_digest"],
            events_digest=state["events_digest"],
            settings_digest=state["settings_digest"],
            last_as_of=state["last_as_of"],
            monitored_columns=state["monitored_columns"],
            feature_references=references_from_state(state["feature_references"]),
            score_histogram=None if histogram_state is None else Histogram.from_state(histogram_state),
            training_metric=state["training_metric"],
            fingerprint=state["fingerprint"],
        )
