"""Finds a tokenizer's files, and reads its settings."""

import json
from typing import Any

from llm_jax import hub, storage
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath
from llm_jax.tokenizers import added_tokens, byte_vocabulary
from llm_jax.tokenizers.usage import TEMPLATE_FILES

MAX_FILE_BYTES = 256 << 20
MODEL_FILES = ("tokenizer.json", "spiece.model", "tokenizer.model")
_SETTINGS_FILES = ("config.json", "special_tokens_map.json", "tokenizer_config.json")
_ADDED_TOKENS_FILE = "added_tokens.json"


def find_model_file(source: str | AnyPath) -> AnyPath:
    """For ByT5, which has no such file, the folder of its settings."""
    path = storage.path(source)
    if path.is_file():
        return path
    if path.suffix in (".json", ".model") and not path.exists():
        raise UserError(f"There is no tokenizer file {source}. Check the path.")
    folder = _run_of_a_checkpoint(path) or hub.locate(
        str(source), [*MODEL_FILES, *_SETTINGS_FILES, _ADDED_TOKENS_FILE, *TEMPLATE_FILES]
    )
    # A run, a saved model and prepared data keep theirs in the subfolder. One beside it is somebody else's.
    is_ours = any((folder / name).is_file() for name in ("config.yaml", "model.yaml", "prepared.json"))
    subfolder = folder / "tokenizer"
    for parent in (subfolder, folder) if is_ours else (folder, subfolder):
        for name in MODEL_FILES:
            if (parent / name).is_file():
                return parent / name
    if _is_byt5(read_all_settings(folder)):
        return folder
    raise UserError(f"{source} has no tokenizer. It needs one of: {', '.join(MODEL_FILES)}.")


def _run_of_a_checkpoint(path: AnyPath) -> AnyPath | None:
    """RUN@STEP, RUN@best and RUN/checkpoints/STEP all have their run's tokenizer."""
    if path.is_dir():
        real = path.resolve()
        run = real.parent.parent if real.parent.name == "checkpoints" else None
    else:
        run = storage.path(str(path).rpartition("@")[0]) if "@" in path.name else None
    return run if run and (run / "config.yaml").is_file() else None


def read(path: AnyPath) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB for a tokenizer's file.")
    return path.read_bytes()


def read_all_settings(folder: AnyPath) -> dict[str, Any]:
    return {key: value for name in _SETTINGS_FILES for key, value in _read_settings(folder / name).items()}


def read_added_tokens(folder: AnyPath, settings: dict[str, Any]) -> added_tokens.Listed:
    ids = _read_settings(folder / _ADDED_TOKENS_FILE)
    try:
        implied = byte_vocabulary.byt5_sentinels(settings) if _is_byt5(settings) else {}
        return added_tokens.listed_in(settings, ids) or implied
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise UserError(
            f"In {folder}, {_ADDED_TOKENS_FILE} or tokenizer_config.json does not list the added tokens with "
            "their ids. Copy or download it again."
        ) from None


def _read_settings(path: AnyPath) -> dict[str, Any]:
    if not path.is_file():
        return {}
    content = read(path)
    try:
        return {key: value for key, value in json.loads(content).items() if value is not None}
    except (ValueError, AttributeError, RecursionError):
        raise UserError(f"{path} is not a JSON object. Copy or download it again.") from None


def _is_byt5(settings: dict[str, Any]) -> bool:
    return settings.get("tokenizer_class") == byte_vocabulary.BYT5_CLASS
