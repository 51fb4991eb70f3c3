"""Prompts as ids, and the refusal of those that a model cannot take. None of it needs the weights."""

from collections.abc import Sequence

from llm_jax.errors import UserError
from llm_jax.inference.batching import Ids
from llm_jax.inference.options import DEFAULT_NEW_TOKENS
from llm_jax.models.config import ModelConfig
from llm_jax.tokenizers.tokenizer import Tokenizer

_CHARACTERS_A_TOKEN = 32  # Far more than a text has, so only a text of several times a model's length is cut short.


def encode_prompts(config: ModelConfig, tokenizer: Tokenizer, prompts: Sequence[str]) -> list[list[int]]:
    """The special tokens that they spell are those tokens. BOS or an encoder's EOS is added, unless it is spelt."""
    for prompt in prompts:
        refuse_a_huge_text(config, tokenizer, prompt, "A prompt")
    rows = tokenizer.encode_with_special_tokens(prompts)
    start, end = list(tokenizer.prefix_ids), [tokenizer.eos_id]
    if config.encoder_decoder:
        return [ids if ids[-1:] == end else ids + end for ids in rows]
    return [(ids if ids[: len(start)] == start else start + ids) or end for ids in rows]


def encode_blanks(config: ModelConfig, tokenizer: Tokenizer, prompts: Sequence[str]) -> list[list[int]]:
    """Texts with sentinels, as denoising gave them to the model: a decoder's input ends in EOS too."""
    for prompt in prompts:
        refuse_a_huge_text(config, tokenizer, prompt, "A prompt")
    start = () if config.encoder_decoder else tokenizer.prefix_ids
    return [[*start, *ids, tokenizer.eos_id] for ids in tokenizer.encode_with_special_tokens(prompts)]


def refuse_a_huge_text(config: ModelConfig, tokenizer: Tokenizer, text: str, what: str) -> None:
    """By its start alone, since tokenising takes a hundred times a text's size in memory."""
    characters = _CHARACTERS_A_TOKEN * config.max_length
    if len(text) > characters and len(tokenizer.encode([text[:characters]])[0]) > 2 * config.max_length:
        raise UserError(
            f"{what} has {len(text):,} characters, but the model takes at most {config.max_length:,} tokens. "
            "Shorten it."
        )


def check_ids(config: ModelConfig, ids: Ids, what: str) -> None:
    if len(ids) > config.max_length:
        raise UserError(
            f"{what} has {len(ids):,} tokens, but the model takes at most {config.max_length:,}. Shorten it."
        )
    if not len(ids) or min(ids) < 0 or max(ids) >= config.vocab_size:
        raise UserError(f"{what} should be one or more ids from 0 to {config.vocab_size - 1:,}.")


def new_tokens(config: ModelConfig, prompt: Ids, wanted: int | None) -> int:
    """How many to write after `prompt` at most."""
    check_ids(config, prompt, "A prompt")
    most = config.max_length
    room = most if config.encoder_decoder else most - len(prompt)
    if (wanted or 1) > room:
        remedy = "Lower max_new_tokens" if room == most else "Lower max_new_tokens, or shorten the prompt"
        raise UserError(
            f"A prompt of {len(prompt):,} tokens leaves room for {room:,} new ones, not {wanted or 1:,}: the model "
            f"takes at most {most:,}. {remedy}."
        )
    return wanted or min(room, DEFAULT_NEW_TOKENS)
