"""Locating and loading Hugging Face encoders, without executing any code or pickle that comes with them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
lazy import transformers
lazy from huggingface_hub import constants as hub_constants
lazy from huggingface_hub import snapshot_download
lazy from safetensors.torch import load_file
lazy from transformers.utils import logging as transformers_logging

from autorisk.errors import InputError
from autorisk.utils.hashing import hash_files
from autorisk.utils.serialization import read_json

_MAX_ETAG_TIMEOUT_SECONDS = 3600
_CONFIG_FILENAME = "config.json"
_WEIGHTS_PATTERN = "model*.safetensors"
_MODEL_FILE_PATTERNS = [
    _CONFIG_FILENAME,
    _WEIGHTS_PATTERN,
    "model.safetensors.index.json",
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "*.model",
    "special_tokens_map.json",
    "added_tokens.json",
]
# Config keys with these substrings can make transformers download a kernel, import a module or open an arbitrary file.
_UNSAFE_KEY_SUBSTRINGS = (
    "implementation",
    "auto_map",
    "quantization",
    "transformers_weights",
    "name_or_path",
    "kernel_config",
)


def require_transformers() -> None:
    """Raise `InputError` if the optional package transformers is not installed."""
    if not find_spec("transformers"):
        raise InputError("pretrained: needs the package transformers; in a clone, run `pip install '.[text]'`")


def locate_model(name: str, revision: str | None = None, config_only: bool = False) -> Path:
    """Return the local directory of a model, downloading it if necessary.

    Args:
        name: An absolute path, or else a model id on the Hugging Face Hub.
        revision: A commit, tag or branch of a Hub model. By default, its main branch.
        config_only: Download and require only config.json.
    """
    require_transformers()
    if os.path.isabs(name):
        directory = Path(name)
    else:
        directory = _download_model(name, revision, [_CONFIG_FILENAME] if config_only else _MODEL_FILE_PATTERNS)
    if not (directory / _CONFIG_FILENAME).is_file():
        raise InputError(f"pretrained: found no config.json in {name}; set it to a model directory or a Hub model id")
    if not config_only and not any(directory.glob(_WEIGHTS_PATTERN)):
        raise InputError(
            f"pretrained: found no model.safetensors in {name}, and pickled weights are never loaded; "
            "set it to a directory that `save_pretrained` wrote"
        )
    return directory


def _download_model(model_id: str, revision: str | None, file_patterns: list[str]) -> Path:
    try:
        with _suppress_transformers_output(), _limit_etag_timeout():
            directory = snapshot_download(
                model_id, revision=revision, allow_patterns=file_patterns, ignore_patterns="*/*"
            )
    except Exception as error:  # The Hub client's exceptions have no common base class.
        raise InputError(
            f"pretrained: {model_id!r} is not a directory and could not be downloaded ({type(error).__name__}); "
            "check the name and `revision`, set HF_ENDPOINT to a mirror or HF_TOKEN for a private model, "
            "or set `pretrained` to a local directory"
        ) from None
    return Path(directory)


@contextmanager
def _limit_etag_timeout() -> Iterator[None]:
    """Cap HF_HUB_ETAG_TIMEOUT within the block. It overrides `etag_timeout`, and huge values overflow in the client."""
    previous_timeout = hub_constants.HF_HUB_ETAG_TIMEOUT
    hub_constants.HF_HUB_ETAG_TIMEOUT = min(previous_timeout, _MAX_ETAG_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        hub_constants.HF_HUB_ETAG_TIMEOUT = previous_timeout


def hash_model_files(directory: Path) -> str:
    """Return a short hash of the files in `directory` that loading the model reads."""
    paths = {path for pattern in _MODEL_FILE_PATTERNS for path in directory.glob(pattern) if path.is_file()}
    return hash_files(sorted(paths))


def read_model_config(directory: Path) -> dict[str, Any]:
    """Return the content of config.json in `directory`, without private and unsafe keys."""
    return _sanitize_config(read_json(directory / _CONFIG_FILENAME))


def load_pretrained_model(directory: Path, with_mlm_head: bool) -> tuple[Any, Any, bool]:
    """Load a Hugging Face model directory.

    Returns:
        The model in evaluation mode, its tokenizer, and whether the checkpoint had all weights. Only those of the
        MLM head may be missing.
    """
    hint = "set it to a text encoder that transformers supports without remote code"
    with _convert_load_errors(f"pretrained: {directory}", hint):
        config = _create_config(read_model_config(directory))
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory, config=config, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids) or not tokenizer.is_fast:
            raise ValueError("it has no tokenizer.json or vocabulary")
        if not with_mlm_head:
            model_class = _get_encoder_class(config)
        elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and tokenizer.mask_token:
            model_class = transformers.MODEL_FOR_MASKED_LM_MAPPING[type(config)]
        else:
            raise InputError(f"pretrained: a {config.model_type} model cannot be adapted by MLM; remove `adapt`")
        model, missing_keys = _load_weights(model_class, directory, config=config, use_safetensors=True)
        encoder_prefix = f"{model.base_model_prefix}." if with_mlm_head else ""
        missing_encoder_keys = [key for key in missing_keys if key.startswith(encoder_prefix)]
        if missing_encoder_keys:
            raise ValueError(f"its weights lack {min(missing_encoder_keys)}")
    return model, tokenizer, not missing_keys


def load_stored_encoder(raw_config: dict[str, Any], weights_path: Path) -> Any:
    """Load, in evaluation mode, an encoder whose config and weights are saved in an autorisk model directory."""
    require_transformers()
    with _convert_load_errors(str(weights_path), "copy the model directory again, or upgrade transformers"):
        config = _create_config(_sanitize_config(raw_config))
        model_class = _get_encoder_class(config)
        model, missing_keys = _load_weights(model_class, None, config=config, state_dict=load_file(weights_path))
        if missing_keys:
            raise ValueError(f"its weights lack {min(missing_keys)}")
    return model


def is_unused_weight(key: str) -> bool:
    """Return whether the parameter named `key` has no effect on the last hidden state."""
    return "pooler" in key.split(".")


def _sanitize_config(config: Any) -> Any:
    """Recursively remove the keys that are private, that hold paths or that could load code."""
    if not isinstance(config, dict):
        return config
    return {
        key: _sanitize_config(value)
        for key, value in config.items()
        if not key.startswith("_") and not any(substring in key for substring in _UNSAFE_KEY_SUBSTRINGS)
    }


def _create_config(sanitized_config: dict[str, Any]) -> Any:
    model_type = str(sanitized_config.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"its model_type {model_type!r} is unknown")
    return transformers.CONFIG_MAPPING[model_type].from_dict(sanitized_config)


def _get_encoder_class(config: Any) -> Any:
    config_class = type(config)
    if config_class in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return transformers.MODEL_FOR_TEXT_ENCODING_MAPPING[config_class]
    is_language_model = (
        config_class in transformers.MODEL_FOR_MASKED_LM_MAPPING
        or config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    if not is_language_model or config.is_encoder_decoder:
        raise ValueError(f"a {config.model_type} model is not a text encoder")
    return transformers.MODEL_MAPPING[config_class]


def _load_weights(model_class: Any, directory: Path | None, **kwargs: Any) -> tuple[Any, list[str]]:
    """Return the model in evaluation mode, and the names of the used parameters that the checkpoint lacks."""
    model, loading_info = model_class.from_pretrained(directory, dtype="float32", output_loading_info=True, **kwargs)
    return model.eval(), [key for key in loading_info["missing_keys"] if not is_unused_weight(key)]


@contextmanager
def _convert_load_errors(location: str, hint: str) -> Iterator[None]:
    try:
        with _suppress_transformers_output():
            yield
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, ImportError, SafetensorError) as error:
        single_line_error = " ".join(str(error).split())
        raise InputError(f"{location}: cannot be loaded ({single_line_error:.150}); {hint}") from None


@contextmanager
def _suppress_transformers_output() -> Iterator[None]:
    """Hide the progress bars and the report of unused weights within the block."""
    previous_verbosity = transformers_logging.get_verbosity()
    was_progress_bar_enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(previous_verbosity)
        if was_progress_bar_enabled:
            transformers_logging.enable_progress_bar()
