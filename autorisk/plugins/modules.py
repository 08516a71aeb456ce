"""The interfaces of the plugins that are `nn.Module`s: field embeddings, encoders, read-outs and tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from autorisk.batch import Batch, Codes, Encoded, ForecastShape, Layout
from autorisk.options import Options
from autorisk.plugins.declarations import EncoderDeclaration, ReadoutDeclaration, TaskDeclaration
from autorisk.plugins.settings import EncoderShape

type EncodeFunction = Callable[[Tensor, Layout], Tensor]
"""Applies the encoder to event embeddings and normalises its output."""

type FieldLossFunction = Callable[[int, Tensor, list[Codes]], Tensor]
"""Maps a source index, states of shape [event_count, embedding_width] and each field's target codes to the mean
reconstruction loss over the fields, shape [event_count]."""


class FieldEmbedding(nn.Module, ABC):
    """The trainable module of a field, which embeds its codes and predicts them from hidden states.

    Attributes:
        places: For a positional field, the row count of the table in `table_rows`. The relative frequencies of these
            rows become inputs of the count projection (the `sketch` setting).
    """

    places = 0
    supports_padding: ClassVar[bool] = False  # See `Task.supports_padding`.

    @abstractmethod
    def forward(self, codes: Codes) -> Tensor:
        """Return embeddings of approximately unit scale, shape [event_count, width]."""

    @abstractmethod
    def loss(self, hidden: Tensor, codes: Codes) -> Tensor:
        """Return the loss of predicting `codes` from `hidden`, shape [event_count, width], for each event."""

    def table_rows(self, codes: Codes) -> tuple[Tensor, Tensor] | None:
        """If `forward` only sums rows of a table, return the table and the indices, shape [event_count, any].

        The lookups of all such fields of a source are fused into one.
        """
        return None

    def rhythm_rows(self, codes: Codes) -> Tensor | None:
        """Return the indices below `places` that the count projection counts: by default those of `table_rows`."""
        lookup = self.table_rows(codes)
        return lookup[1] if lookup else None

    def ignore_cut_off(self) -> None:
        """Stop embedding inputs that depend on the cutoff. A causal model shares one forward pass among cutoffs."""

    def use_full_softmax(self) -> None:
        """Make `loss` use a softmax over the full vocabulary, with a bias, where it would use a sampled softmax."""

    def start_from(self, vectors: Tensor, counts: Tensor) -> None:
        """Initialise the weights from token `vectors`, shape [tokens, width], and frequencies, shape [tokens]."""


class Encoder(EncoderDeclaration, nn.Module, ABC):
    """Maps event embeddings to hidden states.

    An event must not affect other sequences, and padding must not affect any event. If `shape.causal` is set, the
    states have `embedding_width` dimensions, tiles may be shorter than `TILE_SIZE`, and a slot may affect only
    subsequent slots of its own segment.

    Attributes:
        Settings: Defines the encoder's config keys under `model`.
        readouts: The compatible built-in read-outs. The default is the first that the data supports.
        fixed_shape: Whether `layers` can be compiled once for all batches.
        normalised: Whether the encoder ends with its own LayerNorm.
        layers: The modules that `through_layers` applies.
        checkpointing: Whether `through_layers` uses gradient checkpointing.
        compiled: Whether `layers` are compiled.
    """

    fixed_shape: ClassVar[bool] = False
    normalised: ClassVar[bool] = False
    layers: nn.ModuleList

    def __init__(self, shape: EncoderShape) -> None:
        super().__init__()
        self.checkpointing = False
        self.compiled = False

    @abstractmethod
    def forward(self, events: Tensor, layout: Layout) -> Tensor:
        """Map `events`, shape [tile_count, tile_size, embedding_width], to [tile_count, tile_size, hidden]."""

    def compile_layers(self, enabled: bool = True) -> None:
        """Wrap each of `layers` in `torch.compile`, or with `enabled=False` restore eager execution."""
        for layer in self.layers:
            vars(layer).pop("forward", None)
            if enabled:
                layer.forward = torch.compile(layer.forward, dynamic=False)
        self.compiled = enabled

    def through_layers(self, events: Tensor, *context: Any) -> Tensor:
        """Apply `layers` in order, each as `layer(events, *context)`."""
        for layer in self.layers:
            if self.checkpointing and self.training:
                events = checkpoint(layer, events, *context, use_reentrant=False)
            else:
                events = layer(events, *context)
        return events


class Readout(ReadoutDeclaration, nn.Module, ABC):
    """Runs the encoder and pools the hidden states of each sequence into one vector.

    Args:
        shape: The `model` settings.
        counts: The number of columns of `batch.cut_offs.counts`.

    Attributes:
        Settings: Defines the read-out's config keys under `model`.
        any_encoder: If False, only encoders that list this read-out in `readouts` may use it.
        causal: Whether it needs a causal encoder. If so, batches have `cut_offs`.
        learned: If False, the model has no field embeddings, no count projection and no trainable parameters.
    """

    learned: ClassVar[bool] = True
    supports_padding: ClassVar[bool] = False  # See `Task.supports_padding`.

    def __init__(self, shape: EncoderShape, counts: int = 0) -> None:
        super().__init__()

    def start_from(self, batches: Sequence[Batch]) -> None:
        """Initialise from a few training batches, without gradients, before the first optimiser step."""

    @abstractmethod
    def forward(self, batch: Batch, events: Tensor, encode: EncodeFunction) -> Encoded:
        """Return the states and vectors for the embeddings `events`, shape [tile_count, tile_size, embedding_width]."""


class TaskContext(NamedTuple):
    """The inputs of `Task.create`.

    Attributes:
        shape: The `model` settings.
        settings: An instance of the task's `Settings`.
        classes: For a `labelled` task, the class count of each target.
        future: In a causal model, the dimensions of `batch.future`.
    """

    shape: EncoderShape
    settings: Any
    classes: Sequence[int] = ()
    future: ForecastShape | None = None


class Task(TaskDeclaration, nn.Module, ABC):
    """A pretraining objective. All tasks share one forward pass.

    Attributes:
        Settings: Defines the task's config keys.
        paired: Whether sequences 2i and 2i + 1 must be the events before and after a split point of one history.
        labelled: Whether it needs `batch.targets["labels"]`. That reserves half of the labels for pretraining.
        saved: Whether its weights are saved in the model directory.
        causal: Whether it needs a causal model. If so, batches have `future`.
        cut_offs: For a causal task, the number of cutoffs per sequence.
    """

    paired: ClassVar[bool] = False
    labelled: ClassVar[bool] = False
    saved: ClassVar[bool] = False
    # For a paired task: whether it reads only the first `batch.pair_count` pairs, so that other users need no split.
    supports_unpaired_sequences: ClassVar[bool] = False
    # Whether it ignores rows of zeros that are appended to the tensors of a batch, `targets` included, and reads no
    # value back from the device. If all plugins do, a step is captured as a CUDA graph and can be compiled.
    supports_padding: ClassVar[bool] = False
    cut_offs = 1

    def __init__(self, hidden: int) -> None:
        super().__init__()

    @classmethod
    def create(cls, context: TaskContext) -> Task:
        """Create the task with `for_model` and set its `settings`. Override this if the constructor needs them."""
        task = cls.for_model(context.shape)
        if cls.Settings is not Options:
            task.settings = context.settings
        return task

    @classmethod
    def for_model(cls, shape: EncoderShape) -> Task:
        """Create the task from the `model` settings alone."""
        return cls(shape.hidden)

    def start_from(self, batches: Sequence[Batch]) -> None:
        """Initialise from a few prepared training batches, without gradients, before the first optimiser step."""

    def reader(self) -> Tensor | None:
        """Return the prediction head's weights, shape [any, hidden]. The output embedding scales up their span."""
        return None

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """Return `batch` with masked inputs and with targets. Runs in the data loader, so must not use the weights."""
        return batch

    @abstractmethod
    def forward(self, batch: Batch, encoded: Encoded, field_losses: FieldLossFunction) -> dict[str, Tensor]:
        """Return the scalar `loss` and any other metrics to log."""
