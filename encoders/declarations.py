"""The settings and compatibility rules of the built-in encoders and read-outs. This module does not import torch."""

from typing import Any, ClassVar, Literal, Self

import pydantic

from autorisk.batch import TILE_SIZE
from autorisk.options import Options
from autorisk.plugins import EncoderShape, LayerSettings
from autorisk.plugins.declarations import EncoderDeclaration, ReadoutDeclaration

_DEFAULT_MEMORY_SIZE = 16


class BlockSettings(Options):
    """Settings shared by the Auto Risk encoder and its variants."""

    blocks: int | None = pydantic.Field(None, ge=1, le=48, description="the number of blocks: 2 if causal, else 3")
    dropout: float = pydantic.Field(0.0, ge=0, lt=1, description="the dropout probability in the encoder")
    embedding: int | None = pydantic.Field(
        None,
        ge=8,
        le=4096,
        multiple_of=2,
        description="the width of the embedding tables and blocks: `hidden`, or half of it if causal",
    )


class ConvolutionSettings(BlockSettings):
    """Settings of blocks with a convolution."""

    kernel: int = pydantic.Field(5, ge=1, le=63, description="the kernel size of the convolution; must be odd")

    @pydantic.field_validator("kernel")
    @classmethod
    def _validate_kernel(cls, kernel: int) -> int:
        if kernel % 2 == 0:
            raise ValueError(f"is {kernel}; make it odd")
        return kernel


class AttentionSettings(BlockSettings):
    """Settings of blocks with attention."""

    attention: Literal["block", "fixed"] = pydantic.Field(
        "block", description="the attention type: within and among tiles, or through a fixed-size memory"
    )
    heads: int = pydantic.Field(2, ge=1, description="the number of attention heads; must divide `hidden`")
    slots: int | None = pydantic.Field(
        None, ge=1, le=256, description="the memory size of `attention: fixed`; by default 16"
    )

    @pydantic.model_validator(mode="after")
    def _validate_slots(self) -> Self:
        if self.attention == "fixed":
            self.slots = self.slots or _DEFAULT_MEMORY_SIZE
        elif self.slots:
            raise ValueError("`slots` needs `attention: fixed`; set that, or remove it")
        return self


class AutoRiskSettings(ConvolutionSettings, AttentionSettings):
    """Settings of blocks with both a convolution and attention."""


def validate_head_count(shape: EncoderShape) -> None:
    """Raise `ValueError` unless `shape.hidden` is a multiple of `shape.heads`."""
    if shape.hidden % shape.heads:
        raise ValueError(f"`hidden` is {shape.hidden}; make it a multiple of `heads` ({shape.heads})")


class AutoRiskDeclaration(EncoderDeclaration):
    Settings: ClassVar[type[Options]] = AutoRiskSettings
    readouts = ("cutoff", "mean")

    @classmethod
    def adjust(cls, shape: Any) -> None:
        if issubclass(cls.Settings, AttentionSettings):
            validate_head_count(shape)
        shape.blocks = shape.blocks or (2 if shape.causal else 3)
        if shape.causal:
            # The read-out's decayed counts carry much of the signal, so the blocks are narrow and train for more steps.
            shape.embedding = shape.embedding or max(8, shape.hidden // 4 * 2)
            if getattr(shape, "kernel", 1) > TILE_SIZE + 1:
                raise ValueError(f"`kernel` is {shape.kernel}; the maximum in a causal model is {TILE_SIZE + 1}")


class ConvolutionOnlyDeclaration(AutoRiskDeclaration):
    Settings = ConvolutionSettings


class AttentionOnlyDeclaration(AutoRiskDeclaration):
    Settings = AttentionSettings


class BertDeclaration(EncoderDeclaration):
    class Settings(LayerSettings):
        heads: int = pydantic.Field(2, ge=1, description="the number of attention heads; must divide `hidden`")
        embedding: int | None = pydantic.Field(
            None, ge=8, le=4096, description="the width of the embedding tables; by default `hidden`"
        )

    readouts = ("mean", "cls")

    @classmethod
    def adjust(cls, shape: Any) -> None:
        validate_head_count(shape)


class GruDeclaration(EncoderDeclaration):
    Settings = LayerSettings


class NoEncoderDeclaration(EncoderDeclaration):
    Settings = Options
    readouts = ("text_profile",)


class CutoffReadoutDeclaration(ReadoutDeclaration):
    class Settings(Options):
        readout_dropout: float = pydantic.Field(
            0.1, ge=0, lt=1, description="the dropout probability in the `cutoff` read-out"
        )

    causal = True


class MeanPoolingDeclaration(ReadoutDeclaration):
    pass


class ClsTokenDeclaration(ReadoutDeclaration):
    any_encoder = False


class TfidfTextPoolingDeclaration(ReadoutDeclaration):
    any_encoder = False
