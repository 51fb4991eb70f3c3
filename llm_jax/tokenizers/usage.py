"""How a model uses its tokenizer. It is stored in tokenizer_config.json, and so goes wherever the tokenizer goes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from llm_jax.errors import UserError
from llm_jax.storage import AnyPath, StorageError

DEFAULT_TEMPLATE = "default"  # Its name, where a model has several.
TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
MAX_TEMPLATE_BYTES = 1 << 20

_NO_LIMIT = 10**20  # transformers writes 10**30 for a length that it does not know.


@dataclasses.dataclass(frozen=True)
class Usage:
    templates: Mapping[str, str] = dataclasses.field(default_factory=dict)  # for chat, by name
    template_fault: str | None = None  # Why they could not be read. Only chat needs them, so only chat says it.
    date: str | None = None  # The day that a template takes for today, so that a run's batches do not change overnight.
    model_max_length: int | None = None
    stop_ids: tuple[int, ...] = ()
    named_tokens: Mapping[str, str] = dataclasses.field(default_factory=dict)  # with no role here, such as sep_token
    listed_tokens: tuple[str, ...] = ()  # transformers' additional_special_tokens
    unnamed_roles: tuple[str, ...] = ()  # Those that only config.json gives, by id. A template does not see them.
    # Where a text with special tokens gets a space before it, if transformers overrides tokenizer.json in that:
    # at its start ("first"), also after each special token ("always"), or "never".
    prepend_scheme: str | None = None

    def settings(self) -> dict[str, Any]:
        """The keys of tokenizer_config.json, without the empty ones."""
        several = [{"name": name, "template": template} for name, template in self.templates.items()]
        has_only_one = list(self.templates) == [DEFAULT_TEMPLATE]
        settings = {
            **self.named_tokens,
            "additional_special_tokens": list(self.listed_tokens),
            "model_max_length": self.model_max_length,
            "stop_ids": list(self.stop_ids),
            "chat_template": self.templates[DEFAULT_TEMPLATE] if has_only_one else several,
            "chat_template_date": self.date,
            "llm_jax_prepend_scheme": self.prepend_scheme,
        }
        return {key: value for key, value in settings.items() if value}


def read_usage(folder: AnyPath, settings: Mapping[str, Any], roles: Mapping[str, str], specials: set[str]) -> Usage:
    """`specials` are the vocabulary's special tokens. A name for any other text is left out."""
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    listed = []
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(key)
        if isinstance(more, dict):
            named |= more
        elif isinstance(more, list):
            listed += more
    named = {key: _content(token) for key, token in named.items() if key not in roles}
    length, stop_ids, date = (settings.get(key) for key in ("model_max_length", "stop_ids", "chat_template_date"))
    scheme = settings.get("llm_jax_prepend_scheme")
    has_a_length = isinstance(length, int | float) and 0 < length < _NO_LIMIT
    has_stop_ids = isinstance(stop_ids, list) and all(type(token) is int for token in stop_ids)
    try:
        templates, template_fault = read_templates(folder, settings), None
    except StorageError:
        raise
    except UserError as error:
        templates, template_fault = {}, str(error)
    return Usage(
        templates=templates,
        template_fault=template_fault,
        date=date if isinstance(date, str) else None,
        model_max_length=int(settings["model_max_length"]) if has_a_length else None,
        stop_ids=tuple(settings["stop_ids"]) if has_stop_ids else (),
        named_tokens={key: token for key, token in named.items() if token in specials},
        listed_tokens=tuple(token for token in dict.fromkeys(map(_content, listed)) if token in specials),
        prepend_scheme=scheme if scheme in ("first", "always", "never") else None,
    )


def read_templates(folder: AnyPath, settings: Mapping[str, Any]) -> dict[str, str]:
    """As in transformers, files of their own outrank the settings."""
    main_file, others = folder / "chat_template.jinja", folder / "additional_chat_templates"
    files = {DEFAULT_TEMPLATE: main_file} if main_file.is_file() else {}
    if others.is_dir():
        names = sorted(file.name for file in others.iterdir() if file.name.endswith(".jinja"))
        files |= {name.removesuffix(".jinja"): others / name for name in names}
    if files:
        return {name: read_template_file(file) for name, file in files.items()}
    templates = settings.get("chat_template") or {}
    if isinstance(templates, str):
        return {DEFAULT_TEMPLATE: templates}
    if isinstance(templates, list) and all(isinstance(entry, dict) for entry in templates):
        templates = {str(entry.get("name")): entry.get("template") for entry in templates}
    if not isinstance(templates, dict) or not all(isinstance(template, str) for template in templates.values()):
        raise UserError(
            f"In {folder}, the chat_template of tokenizer_config.json should be a text, or a list of entries with a "
            "name and a template. Copy or download it again."
        )
    return templates


def read_template_file(file: AnyPath) -> str:
    if file.stat().st_size > MAX_TEMPLATE_BYTES:
        raise UserError(f"{file} is larger than the limit of {MAX_TEMPLATE_BYTES >> 20} MiB for a chat template.")
    try:
        text = file.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _content(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
