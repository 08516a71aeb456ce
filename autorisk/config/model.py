"""The `model`, `tasks` and `train` sections of the config."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, NonNegativeFloat, PrivateAttr

from autorisk.options import Options

NO_ENCODER = "none"  # As `model.encoder`: no network is trained, and the embedding is the text profile.
AUTO = "auto"  # As a task's weight: 1 if the model supports the task, otherwise 0.
DEFAULT_TASKS = {"mlm": 1.0, "quick_thought": 1.0, "forecast": AUTO}


class ModelSettings(Options):
    """The settings common to all models. Extra keys belong to the encoder or the read-out, which validate them."""

    model_config = ConfigDict(extra="allow")

    encoder: str = Field(
        "autorisk",
        description="the network's layers: `autorisk`, `conv`, `attention`, `bert`, `gru`, a plugin, or `none`",
    )
    pooling: str | None = Field(None, description="the read-out: `cutoff` if events have times, `mean`, or `cls`")
    hidden: int = Field(128, ge=8, le=4096, multiple_of=2, description="the hidden size of the network, an even number")
    fusion: Literal["add", "concat"] = Field("add", description="how an event's field embeddings are combined")
    max_events: int = Field(
        4000, ge=1, le=131_072, description="the maximum number of events per sample; the latest are kept"
    )
    sketch: bool = Field(True, description="appends `3 * hidden` dimensions, projected from token counts")
    start: Literal["cooccurrence", "random"] = Field(
        "cooccurrence", description="the initialisation of the embeddings: from co-occurrence counts, or random"
    )
    mlm_head: Literal["sampled", "bert"] = Field(
        "sampled", description="the MLM output layer: a sampled softmax, or a full softmax as in BERT"
    )
    _causal: bool = PrivateAttr(False)

    @property
    def embedding_width(self) -> int:
        """The dimension of an event's embedding: the encoder's `embedding` setting, or else `hidden`."""
        return getattr(self, "embedding", None) or self.hidden

    @property
    def causal(self) -> bool:
        """Whether the read-out requires a causal encoder, in which no event attends to a subsequent one."""
        return self._causal

    def set_causal(self, causal: bool) -> None:
        """Set `causal`, which is derived from the read-out and is not a config key."""
        self._causal = causal

    if TYPE_CHECKING:  # At run time, pydantic exposes the extra keys as attributes.

        def __getattr__(self, setting: str) -> Any: ...


class TaskSpec(Options):
    """A task's weight in the loss. Extra keys are settings of the task plugin."""

    model_config = ConfigDict(extra="allow")

    weight: NonNegativeFloat = Field(1.0, description="the task's weight in the total loss; 0 disables the task")


def parse_task_spec(entry: Any) -> TaskSpec:
    """Parse an entry of `tasks`: a weight, `auto` (parsed as weight 1), or a mapping of the weight and settings."""
    if isinstance(entry, dict):
        return TaskSpec.model_validate(entry)
    return TaskSpec.model_validate({} if entry == AUTO else {"weight": entry})


def _validate_task_entry(entry: Any) -> Any:
    """Validate an entry of `tasks`, and convert a bare weight to a float."""
    weight = parse_task_spec(entry).weight
    return entry if isinstance(entry, dict) or entry == AUTO else weight


TaskWeights = dict[str, Annotated[Any, AfterValidator(_validate_task_entry)]]


class TrainSettings(Options):
    """The training limits, the hardware, and the optimiser's settings."""

    max_minutes: float | None = Field(
        None, gt=0, description="the time limit of pretraining, including compilation but not data preparation"
    )
    max_steps: int | None = Field(
        None,
        ge=0,
        description="the step limit, by default from the data. The first limit reached ends the run",
    )
    seed: int = Field(0, ge=0, lt=2**32, description="the random seed of training and of the folds")
    lr: float | None = Field(None, gt=0, description="the peak learning rate: 0.004 if causal, else 0.002")
    weight_decay: float = Field(0.01, ge=0, description="AdamW's weight decay, for the linear layers")
    batch_events: int | None = Field(
        None,
        ge=64,
        le=2**20,
        description="slots in a batch: 8,192 or, if causal, by the data and the device",
    )
    batch_users: int | None = Field(
        None, ge=1, le=2**14, description="the number of full histories per batch, instead of `batch_events`"
    )
    window: int = Field(64, ge=1, description="in a non-causal model, the length in events of most training sequences")
    long_share: float = Field(
        0.2, ge=0, lt=1, description="in such a model, the fraction of events in longer sequences"
    )
    accumulate: int = Field(1, ge=1, description="the number of batches per optimiser step")
    gradient_checkpointing: bool = Field(False, description="recomputes activations: less memory, more time")
    checkpoint_seconds: float = Field(60, ge=0, description="the interval between checkpoints")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="`auto` uses a GPU if one is available")
    devices: int = Field(1, ge=1, le=64, description="the number of GPUs or CPU processes, each with its own batch")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        "auto", description="the precision of training; `fp16` needs a GPU"
    )
    keep: Literal["best", "last"] | None = Field(
        None, description="the weights to save: `best` on the validation users if the model is causal, else `last`"
    )
    tune_minutes: float | None = Field(
        None, ge=0, description="a time limit for fine-tuning in `evaluate` and `score`; 0 disables fine-tuning"
    )
    compile: bool | None = Field(
        None, description="whether to use `torch.compile`; by default, if the run is long enough to amortise it"
    )
