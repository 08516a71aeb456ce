"""The directory of a model that was fine-tuned on one target."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

from autorisk.artifacts.embedder import TorchEmbedder
from autorisk.errors import InputError
from autorisk.migrations.artifacts import compute_legacy_finetuned_fingerprint, migrate_finetuned_metadata
from autorisk.model.linear_head import LinearHead
from autorisk.utils.array_io import save_arrays
from autorisk.utils.artifact_format import ArtifactFormat
lazy from autorisk.model.embedding_model import EmbeddingModel
lazy from autorisk.model.serialization import load_weights, serialize_weights

FINETUNE_HINT = "run `autorisk finetune` again"
FINETUNED_FORMAT = ArtifactFormat(
    "fine-tuned model", "finetuned.json", 3, FINETUNE_HINT, compute_legacy_finetuned_fingerprint
)
_WEIGHTS_FILE = "weights.safetensors"
_HEAD_FILE = "head.safetensors"


class FinetunedModel:
    """A saved fine-tuned model. Its network is loaded, and torch is imported, on first use of `model` or `embedder`.

    Attributes:
        directory: Where it is saved.
        fingerprint: The hash of its metadata and files.
        classes: The target's classes, or none for regression.
        head: The linear map from its embeddings to the target's logits.
        is_automatic: Whether `evaluate` or `score` created it, rather than an explicit `finetune`.
    """

    def __init__(
        self, directory: Path, target: str, pretrained_fingerprint: str, get_pretrained: Callable[[], EmbeddingModel]
    ) -> None:
        """Verify the directory, and read its metadata and head.

        Args:
            directory: A directory written by `save_finetuned_model`, or one with a copy of its files.
            target: The target's name, for error messages.
            pretrained_fingerprint: The fingerprint of the pretrained model that it must derive from.
            get_pretrained: Returns that model, whose copy receives the fine-tuned weights.
        """
        self.directory = directory
        self._get_pretrained = get_pretrained
        with FINETUNED_FORMAT.read_directory(directory) as stored_metadata:
            metadata = migrate_finetuned_metadata(stored_metadata, stored_metadata["format"])
            if metadata["pretrained_fingerprint"] != pretrained_fingerprint:
                raise InputError(
                    f"{directory}: target {target!r} was fine-tuned from the pretrained model "
                    f"{metadata['pretrained_fingerprint']}, and this one is {pretrained_fingerprint}; {FINETUNE_HINT}"
                )
            self.fingerprint: str = metadata["fingerprint"]
            self.classes: list[str] = metadata["classes"]
            self.is_automatic: bool = metadata["is_automatic"]
            head_arrays = load_file(directory / _HEAD_FILE)
            self.head = LinearHead(head_arrays["weights"], head_arrays["bias"])

    @cached_property
    def model(self) -> EmbeddingModel:
        """The fine-tuned network in evaluation mode, on the pretrained model's device."""
        model = self._get_pretrained().copy().eval()
        with FINETUNED_FORMAT.read_directory(self.directory, self.fingerprint) as metadata:
            # Formats 1 to 3 have the state dict keys of the model format with the same number.
            load_weights(model, self.directory / _WEIGHTS_FILE, metadata["format"])
        return model

    @cached_property
    def embedder(self) -> TorchEmbedder:
        """The embedder of `model`."""
        return TorchEmbedder(self.model)


def save_finetuned_model(
    directory: Path,
    model: EmbeddingModel,
    head: LinearHead,
    *,
    target: str,
    classes: list[str],
    pretrained_fingerprint: str,
    is_automatic: bool,
) -> str:
    """Write a fine-tuned model atomically, and return its fingerprint. `FinetunedModel` describes the arguments."""
    metadata: dict[str, Any] = {
        "target": target,
        "classes": classes,
        "pretrained_fingerprint": pretrained_fingerprint,
        "is_automatic": is_automatic,
    }
    with FINETUNED_FORMAT.write_directory(directory, metadata) as temporary_directory:
        (temporary_directory / _WEIGHTS_FILE).write_bytes(serialize_weights(model))
        save_arrays(temporary_directory / _HEAD_FILE, {"weights": head.weights, "bias": head.bias})
    return metadata["fingerprint"]
