"""Chat templates in the styles of well-known models, and small tokenizers that have their special tokens."""

import json

import tokenizers

from llm_jax.tokenizers.byte_vocabulary import bytes_backend

# Trims the contents, and dates the system turn, which it always writes.
LLAMA3 = """\
{{ bos_token -}}
{% set has_system = messages[0].role == 'system' %}
<|start_header_id|>system<|end_header_id|>

Year: {{ strftime_now('%Y') }}
{{ messages[0].content | trim if has_system else '' }}<|eot_id|>
{%- for turn in messages[1 if has_system else 0:] %}
    {{- '<|start_header_id|>' ~ turn.role ~ '<|end_header_id|>\\n\\n' ~ (turn.content | trim) ~ '<|eot_id|>' -}}
{% endfor %}
{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}
"""

# Drops the reasoning of earlier turns, gives the last one an empty one, and writes calls of tools.
QWEN = """\
{{ bos_token | default('') -}}
{% set last = namespace(question=0) %}
{% for turn in messages | reverse %}
    {% if turn.role != 'user' %}{% continue %}{% endif %}
    {% set last.question = messages | length - loop.index %}
    {% break %}
{% endfor %}
{% for turn in messages %}
    {% set text = turn.content | default('') %}
    {% if turn.role == 'assistant' %}
        {% set thought = text.partition('</think>')[0].split('<think>')[-1].strip() if '</think>' in text else '' %}
        {% set text = text.split('</think>')[-1].lstrip('\\n') %}
        {% if loop.index0 > last.question %}{% set text = '<think>' + thought + '</think>\\n' + text %}{% endif %}
    {% endif %}
    {{- '<|im_start|>' + turn.role + '\\n' + text -}}
    {% for call in turn.tool_calls | default([]) %}<call>{{ call | tojson }}</call>{% endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""

# Has no generation prompt, wants the roles in turn, and moves the system turn into the user's first or last.
_MISTRAL = """\
{% set system = messages[0].content if messages[0].role == 'system' else none %}
{% set turns = messages if system is none else messages[1:] %}
{{ bos_token -}}
{% for turn in turns %}
    {% if turn.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Take turns.') }}{% endif %}
    {% if turn.role == 'assistant' %}
        {{- ' ' + turn.content | trim + eos_token -}}
    {% elif system and WHERE %}
        {{- '[INST] ' + system + '\\n\\n' + turn.content + '[/INST]' -}}
    {% else %}
        {{- '[INST] ' + turn.content + '[/INST]' -}}
    {% endif %}
{% endfor %}
"""
MISTRAL = _MISTRAL.replace("WHERE", "loop.first")
MISTRAL_LAST = _MISTRAL.replace("WHERE", "loop.revindex <= 2")

TAGGED = """\
{% for turn in messages %}
<|im_start|>{{ turn.role }}
{% if turn.role == 'assistant' %}
{% generation %}{{ turn.content }}<|im_end|>{% endgeneration +%}
{% else %}
{{ turn.content }}<|im_end|>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
"""

STYLES = {"llama3": LLAMA3, "qwen": QWEN, "mistral": MISTRAL, "mistral_last": MISTRAL_LAST, "tagged": TAGGED}
SPECIALS = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "[INST]", "[/INST]"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
]


def turns(*contents, system=None):
    """The user's and the assistant's, in turn."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    roles = ["user", "assistant"]
    return opening + [{"role": roles[number % 2], "content": content} for number, content in enumerate(contents)]


def write_tokenizer(folder, template, backend=None, **settings):
    """By default each byte is a token, and those of SPECIALS follow."""
    backend = backend or bytes_backend()
    backend.add_special_tokens([tokenizers.AddedToken(token, normalized=False) for token in SPECIALS])
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | {"chat_template": template} | settings))
    return folder
