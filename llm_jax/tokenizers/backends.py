"""Copies of the library's tokenizer, each changed for one use, and its JSON with exact scores."""

import array
import json
import re
from collections.abc import Collection
from typing import Any

import tokenizers

from llm_jax.tokenizers.conventions import CLEANED_UP

SENTINEL = re.compile(r"<extra_id_\d+>")
_SCORE = re.compile(r'(?<=[^\\]", )-\d+\.\d+(?=\](, \["|\]))')


def recognising(
    backend: tokenizers.Tokenizer, sentinel_ids: Collection[int], recognised: Collection[int]
) -> tokenizers.Tokenizer:
    """A copy in which no text gives a control token, other than those `recognised`."""
    spec = spec_of(backend)
    pieces = spec["model"]["vocab"] if spec["model"]["type"] == "Unigram" else []
    added = spec["added_tokens"]
    controls = {token["id"] for token in added if token["special"] or SENTINEL.fullmatch(token["content"])}
    # Unigram also holds control tokens as ordinary pieces. No text reaches it with both kinds of space.
    hidden = {number for number in controls.union(sentinel_ids) - set(recognised) if number < len(pieces)}
    for number in hidden:
        pieces[number][0] = f"▁ \uffff{number}"
    for token in added:
        if token["id"] in recognised:
            token["special"] = False
        elif token["id"] in hidden:
            token["content"] = pieces[token["id"]][0]
    encoder = tokenizers.Tokenizer.from_str(to_json(spec))
    encoder.encode_special_tokens = True
    return encoder


def without_clean_up(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """The clean-up is found among the decoder's steps, since a run's saved tokenizer has no other trace of it."""
    spec = json.loads(backend.to_str())
    steps = (spec["decoder"] or {}).get("decoders", [])
    clean_up = [{"type": "Replace", "pattern": {"String": text}, "content": text.strip()} for text in CLEANED_UP]
    kept = [step for step in steps if step not in clean_up]
    if kept == steps:
        return backend
    spec["decoder"]["decoders"] = kept
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def spec_of(backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """The tokenizer.json, with Unigram's scores put back to the float32 values that SentencePiece gave them."""
    spec = json.loads(backend.to_str())
    if spec["model"]["type"] == "Unigram":
        pieces, scores = zip(*spec["model"]["vocab"], strict=True)
        spec["model"]["vocab"] = [list(pair) for pair in zip(pieces, array.array("f", scores), strict=True)]
    return spec


def to_json(spec: dict[str, Any]) -> str:
    """Spells Unigram's scores so that the library reads them exactly, since their last bit settles ties.

    Its parser rounds a number's digits to a float and then divides by a power of ten, which can be one bit off.
    """

    def spell(match: re.Match[str]) -> str:
        score = float(match[0])
        for places in range(14, 19):
            text = f"{score:.{places}f}"
            as_parsed = float(text.replace(".", "")) / 10**places
            if as_parsed == score:
                return text
        return match[0]

    return _SCORE.sub(spell, json.dumps(spec, ensure_ascii=False))
