"""The config keys of the `text` field kind."""

import os
from typing import Any, Literal, Self

import pydantic

from autorisk.options import Options

PRETRAINED_SETTINGS = {"adapt", "max_length", "precision", "revision"}  # The keys that require `pretrained`.
_REDACTED_PATH = "(a directory)"


class AdaptationSettings(Options):
    """The limits on continued MLM training of a pretrained encoder on the field's texts."""

    max_minutes: float = pydantic.Field(5, gt=0)
    max_steps: int | None = pydantic.Field(None, ge=1)


class TextSettings(Options):
    """The settings of a text field."""

    pool: Literal["conv", "average"] = pydantic.Field("conv", description="how subwords are pooled into one vector")
    min_count: int = pydantic.Field(3, ge=1, description="a word of fewer users does not affect the vocabulary")
    vocabulary: int = pydantic.Field(8000, ge=16, le=10**6, description="the number of subwords to learn")
    max_tokens: int = pydantic.Field(64, ge=1, le=4096, description="a longer text is truncated")
    numbers: bool = pydantic.Field(True, description="whether the amounts in the text become amount fields")
    personal: bool | None = pydantic.Field(
        None, description="`true` learns only words of 1,000 users, `false` all that reach `min_count`, even names"
    )
    pretrained: str | None = pydantic.Field(None, min_length=1, description="a Hugging Face encoder: name or directory")
    revision: str | None = pydantic.Field(
        None, min_length=1, description="the commit, tag or branch of `pretrained` on the Hub"
    )
    adapt: AdaptationSettings | None = pydantic.Field(
        None, description="MLM on your text first: `{max_minutes: 5, max_steps}`"
    )
    max_length: int = pydantic.Field(128, ge=4, le=8192, description="the token limit of the pretrained encoder")
    precision: Literal["fp32", "bf16"] = pydantic.Field("fp32", description="of the pretrained encoder")

    @pydantic.model_validator(mode="after")
    def _validate_pretrained_settings(self) -> Self:
        dependent_keys = self.model_fields_set & PRETRAINED_SETTINGS
        if dependent_keys and not self.pretrained:
            raise ValueError(f"`{min(dependent_keys)}` needs `pretrained`; add it")
        if self.revision and self.pretrained and os.path.isabs(self.pretrained):
            raise ValueError("`revision` is for a model on the Hub, but `pretrained` is a directory; remove it")
        return self

    @pydantic.model_serializer(mode="wrap")
    def _serialize_settings(self, handler: Any) -> dict[str, Any]:
        """Omit unused keys, and redact the path of a local encoder: a model directory contains no local paths."""
        content = handler(self)
        if not self.pretrained:
            return {key: value for key, value in content.items() if key not in {"pretrained", *PRETRAINED_SETTINGS}}
        if os.path.isabs(self.pretrained):
            return content | {"pretrained": _REDACTED_PATH}
        return content
