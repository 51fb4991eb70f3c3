"""What transformers makes of a tokenizer's settings, beyond what its tokenizer.json says."""

from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

T5_FAMILIES = ("t5", "mt5")
FAMILIES_WITH_DEFAULT_NAMES = ("llama", "gpt2", "byt5", *T5_FAMILIES)  # for the special tokens, in transformers
CLEANED_UP = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")  # transformers drops these spaces.
_USUAL_NAMES = {
    "eos_token": ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]", "[SEP]"),
    "bos_token": ("<s>", "<|begin_of_text|>", "<bos>", "[BOS]"),
    "pad_token": ("<pad>", "[PAD]"),
    "unk_token": ("<unk>", "[UNK]"),
}


def find_roles(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> dict[str, str]:
    """Each control token by its name in the settings, else by its id there, else by its usual names."""
    roles = {"eos_token": "</s>"}  # Added to a vocabulary that has none, since documents must end somehow.
    names_all_its_tokens = "tokenizer_class" in settings and "eos_token" in settings
    for role, usual_names in _USUAL_NAMES.items():
        name = settings.get(role)
        candidates = [name.get("content") if isinstance(name, dict) else name]
        number = settings.get(f"{role}_id")
        if isinstance(number, list) and number:
            number = number[0]
        if isinstance(number, int) and 0 <= number < 2**32:
            candidates.append(backend.id_to_token(number))
        if role == "eos_token" or not names_all_its_tokens:
            candidates.extend(usual_names)
        for token in candidates:
            if isinstance(token, str) and backend.token_to_id(token) is not None:
                roles[role] = token
                break
    return roles


def follow_transformers(backend: tokenizers.Tokenizer, family: str, clean_up: bool) -> None:
    """transformers 5 overrides parts of a tokenizer.json by the model's family, and published scores rest on that."""
    if family.startswith(T5_FAMILIES):
        if isinstance(backend.normalizer, normalizers.Sequence):
            maps = [step for step in backend.normalizer if isinstance(step, normalizers.Precompiled)]  # type: ignore[attr-defined]
            if maps:
                backend.normalizer = maps[0]
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
        decoding: list[Any] = [decoders.Metaspace()]
        if backend.token_to_id("<0x00>") is not None:  # mT5 spells a rare character in bytes.
            decoding.append(decoders.ByteFallback())
        if clean_up:
            decoding += [decoders.Fuse(), *(decoders.Replace(text, text.strip()) for text in CLEANED_UP)]
        backend.decoder = decoders.Sequence(decoding) if len(decoding) > 1 else decoding[0]
    elif family.startswith("gpt2") and isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence):
        steps = [step for step in backend.pre_tokenizer if not isinstance(step, pre_tokenizers.Digits)]  # type: ignore[attr-defined]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)


def llamas_prepend_scheme(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> str | None:
    """transformers 5 builds a LlamaTokenizer from the settings, whatever tokenizer.json says, but not for Mistral.

    Only text with special tokens follows that, so that a corpus keeps the ids with which it was prepared.
    """
    is_llamas = str(settings.get("tokenizer_class")).removesuffix("Fast") == "LlamaTokenizer"
    is_sentencepiece = isinstance(backend.model, models.BPE) and backend.model.byte_fallback
    if not is_llamas or not is_sentencepiece or settings.get("model_type", "llama") != "llama":
        return None
    if settings.get("add_prefix_space") is False:
        return "never"
    return "always" if settings.get("legacy") else "first"


def prepend_spaces(backend: tokenizers.Tokenizer, scheme: str | None) -> None:
    if scheme:
        backend.normalizer = None  # type: ignore[assignment]
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
