"""Encodes a text in which some spellings of special tokens are those tokens, and others are text.

The library knows only all or none. So the encoder takes every spelling for text, and has an alias for each token, which
no text holds. The text is still encoded in one piece, since the ids of a part depend on where it stands.
"""

import re
import secrets
from collections.abc import Mapping

import numpy as np
import tokenizers

_ALIAS = f"\ufdd0{secrets.token_hex(8)}"  # U+FDD0 and U+FDD1 are noncharacters.


def alias(token: int) -> str:
    return f"{_ALIAS}{token}\ufdd1"


def has_an_alias(text: str) -> bool:
    return _ALIAS in text


def any_of(texts: list[str]) -> re.Pattern[str]:
    """Matches the longest of them, as the library does, or nothing if there are none."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class AliasEncoder:
    def __init__(self, encoder: tokenizers.Tokenizer, specials: Mapping[int, tokenizers.AddedToken]) -> None:
        """Takes over `encoder`, which should take `specials` for text."""
        encoder.add_tokens([_renamed(token, alias(number)) for number, token in specials.items()])
        encoder.post_processor = None  # type: ignore[assignment]  # It would trim the spaces off the offsets.
        self.encoder = encoder
        vocabulary = encoder.get_vocab()
        alias_ids = [vocabulary[alias(number)] for number in specials]
        self._real_ids = np.arange(max(vocabulary.values()) + 1, dtype=np.int32)
        self._real_ids[alias_ids] = list(specials)

    def real_ids(self, ids: list[int]) -> np.ndarray:
        """For those that `encoder` gave."""
        return self._real_ids[ids]


def _renamed(token: tokenizers.AddedToken, name: str) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False, special=False)
