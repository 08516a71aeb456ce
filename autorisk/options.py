"""The base class of all typed settings."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from autorisk.errors import InputError, suggest_name


class Options(BaseModel):
    """A pydantic model that rejects unknown keys and suggests the closest known key."""

    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, raw_value: Any) -> Any:
        if isinstance(raw_value, dict) and cls.model_config.get("extra") != "allow":
            for key in raw_value:
                if key not in cls.model_fields:
                    hint = suggest_name(str(key), cls.model_fields) if cls.model_fields else "remove it"
                    raise ValueError(f"unknown key {key!r}; {hint}")
        return raw_value

    @classmethod
    def parse(cls, raw_value: Any, config_key: str = "") -> Self:
        """Validate `raw_value` and return it as an instance.

        Args:
            raw_value: The settings as parsed from YAML, or an instance.
            config_key: Dotted path of `raw_value` in the config, which prefixes error messages.

        Raises:
            InputError: For the first validation error.
        """
        try:
            return cls.model_validate(raw_value)
        except ValidationError as validation_error:
            error = validation_error.errors()[0]
            key = ".".join(filter(None, [config_key, *map(str, error["loc"])]))
            if error["type"] == "missing":
                message = "is required; add it"
            elif error["type"] == "value_error":
                message = str(error["ctx"]["error"])
            elif error["type"] in ("model_type", "dict_type"):
                message = f"found {error['input']!r:.60}; expected `key: value` pairs"
            else:
                message = f"found {error['input']!r:.60}; {error['msg'][0].lower()}{error['msg'][1:]}"
            raise InputError(f"{key}: {message}" if key else message) from None
