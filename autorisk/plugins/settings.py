"""The settings that encoders and read-outs are built from."""

from typing import Any, Literal, Protocol

import pydantic

from autorisk.options import Options


class EncoderShape(Protocol):
    """The `model` settings. The encoder's and the read-out's own settings are attributes too, with defaults applied."""

    hidden: int
    max_events: int

    @property
    def embedding_width(self) -> int:
        """The dimension of an event embedding."""

    @property
    def causal(self) -> bool:
        """Whether an event's state must be independent of subsequent events."""

    def __getattr__(self, setting: str) -> Any: ...


class LayerSettings(Options):
    """The settings of any encoder that is a stack of layers."""

    blocks: int = pydantic.Field(3, ge=1, le=48, description="the number of encoder layers")
    dropout: float = pydantic.Field(0.0, ge=0, lt=1, description="the dropout probability in the encoder")


class GeneralSettings(LayerSettings):
    """The default settings of an encoder that declares none."""

    attention: Literal["block", "fixed"] = "block"
    heads: pydantic.PositiveInt = 2
    kernel: pydantic.PositiveInt = 5
    slots: pydantic.PositiveInt = 16
