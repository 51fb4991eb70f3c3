"""Chooses a chat template: the one that the user names, else the model's own, else `plain`."""

import datetime
import functools
from collections.abc import Callable

from llm_jax import storage, terminal
from llm_jax.errors import UserError, unknown
from llm_jax.tokenizers.chat.encoder import ChatEncoder
from llm_jax.tokenizers.tokenizer import Tokenizer, load_tokenizer
from llm_jax.tokenizers.usage import DEFAULT_TEMPLATE, read_template_file

_PLAIN = """\
{% for message in messages %}
    {% if message.tool_calls %}{{ raise_exception('it has no form for tool_calls') }}{% endif %}
    {{- message.role | capitalize + ':\\n' + message.content -}}
    {{- (CLOSING if message.role == 'assistant' else '') + '\\n\\n' -}}
{% endfor %}
{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"""

_CHATML = """\
{% for message in messages %}
    {% if message.tool_calls %}{{ raise_exception('it has no form for tool_calls') }}{% endif %}
    {{- '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' -}}
{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def _plain(tokenizer: Tokenizer, encoder_decoder: bool) -> str:
    """Needs no new token, and closes a turn with EOS, which a base model has already learned to write."""
    return _start(tokenizer) + _PLAIN.replace("CLOSING", "''" if encoder_decoder else "eos_token")


def _chatml(tokenizer: Tokenizer, encoder_decoder: bool) -> str:
    if not all(token in tokenizer.special_ids for token in ("<|im_start|>", "<|im_end|>")):
        raise UserError(
            "The chat template chatml needs the special tokens <|im_start|> and <|im_end|>, which this tokenizer "
            "lacks. The template plain needs none."
        )
    return _start(tokenizer) + _CHATML


def _start(tokenizer: Tokenizer) -> str:
    """BOS, for a model whose texts begin with it."""
    spelt = tokenizer.decode(tokenizer.prefix_ids, specials=True)
    return f"{{{{ {spelt!r} }}}}" if spelt else ""


BUILT_IN: dict[str, Callable[[Tokenizer, bool], str]] = {"plain": _plain, "chatml": _chatml}


def with_chat_template(tokenizer: Tokenizer, name: str | None = None, *, encoder_decoder: bool = False) -> Tokenizer:
    """A copy that has a template, and the template's closing token among its stop ids.

    `name` is a built-in one's, that of one of the model's several, a .jinja file, or another MODEL.
    """
    templates = dict(tokenizer.usage.templates)
    if name is not None:
        templates[DEFAULT_TEMPLATE] = _named(name, tokenizer, encoder_decoder)
    elif tokenizer.usage.template_fault:
        raise UserError(f"{tokenizer.usage.template_fault} Or name another template, such as plain.")
    elif not templates:
        templates[DEFAULT_TEMPLATE] = _plain(tokenizer, encoder_decoder)
    elif DEFAULT_TEMPLATE not in templates:
        raise UserError(f"The model has several chat templates, and no default. Name one: {', '.join(templates)}.")
    date = None
    if "strftime_now" in templates[DEFAULT_TEMPLATE]:
        date = tokenizer.usage.date or datetime.date.today().isoformat()
    tokenizer = tokenizer.with_usage(templates=templates, template_fault=None, date=date)
    closing_ids = ChatEncoder(tokenizer).closing_ids  # This also refuses a template that is broken.
    if encoder_decoder:  # Its answers end in EOS.
        return tokenizer
    if not closing_ids:
        _warn_of_no_closing_token(templates[DEFAULT_TEMPLATE])
    return tokenizer.with_stop_ids([*tokenizer.stop_ids, *closing_ids])


@functools.cache  # once for each template
def _warn_of_no_closing_token(template: str) -> None:
    terminal.warn(
        "The chat template does not end the assistant's turn with a special token of this tokenizer, so an answer may "
        "not stop there. End the turn with {{ eos_token }}, or name another template, such as plain."
    )


def _named(name: str, tokenizer: Tokenizer, encoder_decoder: bool) -> str:
    own = tokenizer.usage.templates
    if name in own:
        return own[name]
    if built_in := BUILT_IN.get(name.strip().lower()):
        return built_in(tokenizer, encoder_decoder)
    path = storage.path(name)
    if path.suffix.lower() in (".jinja", ".jinja2", ".j2"):
        if not path.is_file():
            raise UserError(f"There is no chat template {name}. Check the path.")
        template = read_template_file(path)
        if not template.strip():
            raise UserError(f"The chat template {name} is empty.")
        return template
    if path.is_file():
        raise UserError(f"{name} is not a .jinja file. Rename a chat template's file, or give a model's folder.")
    is_a_bare_word = not path.exists() and "/" not in name and "@" not in name
    if is_a_bare_word:
        raise UserError(f"{unknown('chat template', name, [*BUILT_IN, *own])} A .jinja file or a MODEL serves too.")
    other = load_tokenizer(name)
    if other.usage.template_fault:
        raise UserError(other.usage.template_fault)
    if other.chat_template is None:
        raise UserError(f"{name} has no chat template. Name a chat model, a .jinja file, or: {', '.join(BUILT_IN)}.")
    return other.chat_template
