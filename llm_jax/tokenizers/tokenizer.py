"""One tokenizer class, whatever its origin. Inside, each is a tokenizer.json of the `tokenizers` library."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import models, processors

from llm_jax import terminal
from llm_jax.arguments import as_ids, as_texts
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath
from llm_jax.tokenizers import added_tokens, backends, byte_vocabulary, conventions, files
from llm_jax.tokenizers.special_tokens import AliasEncoder, alias, any_of, has_an_alias
from llm_jax.tokenizers.usage import DEFAULT_TEMPLATE, Usage, read_usage

SENTINELS = 100

_SENTINEL_WITH_NO_SPACE_BEFORE = re.compile(r"(?<=\S)<extra_id_\d+>")


class Tokenizer:
    """Text to ids and back. `roles` names the control tokens as transformers does: {"eos_token": "</s>", ...}."""

    def __init__(self, backend: tokenizers.Tokenizer, roles: dict[str, str], usage: Usage | None = None) -> None:
        backend.no_padding()
        backend.no_truncation()
        added = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        backend.add_special_tokens([token for token in dict.fromkeys(roles.values()) if token not in added])
        self._backend = backend
        self._roles = roles
        self.usage = usage or Usage()
        self._alias_encoders: list[AliasEncoder] = []  # One at most. It is slow to make, so `with_usage` shares it.
        ids: dict[str, Any] = {role: backend.token_to_id(token) for role, token in roles.items()}
        self.eos_id: int = ids["eos_token"]
        self.pad_id: int | None = ids.get("pad_token")
        self.bos_id: int | None = ids.get("bos_token")
        self.unk_id: int | None = None if ids.get("unk_token") == self.eos_id else ids.get("unk_token")
        self.vocab_size: int = max(backend.get_vocab().values()) + 1
        self.sentinel_ids = _find_sentinels(backend)
        self._sentinels_are_pieces = bool(self.sentinel_ids) and backend.token_to_id("<extra_id_0>") is None
        self.prefix_ids = _find_prefix(backend)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the encoders, since a pickled one would take text for control tokens again."""
        return Tokenizer, (self._backend, self._roles, self.usage)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give a corpus the same ids. Adding sentinels leaves it alone."""
        spec = backends.spec_of(self._backend)
        added = [token for token in spec["added_tokens"] if not token["special"]]
        parts = [spec["normalizer"], spec["pre_tokenizer"], spec["model"], added, self.eos_id]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Those that end a text: the model's own, and EOS."""
        return tuple(dict.fromkeys([*self.usage.stop_ids, self.eos_id]))

    @property
    def chat_template(self) -> str | None:
        return self.usage.templates.get(DEFAULT_TEMPLATE)

    @property
    def template_variables(self) -> dict[str, str]:
        """The special tokens that a chat template knows by name, such as eos_token."""
        named_roles = {role: token for role, token in self._roles.items() if role not in self.usage.unnamed_roles}
        return {**self.usage.named_tokens, **named_roles}

    @cached_property
    def specials(self) -> dict[int, tokenizers.AddedToken]:
        """The special tokens by id, without the sentinels."""
        added = sorted(self._backend.get_added_tokens_decoder().items())
        sentinels = set(self.sentinel_ids)
        return {number: token for number, token in added if token.special and number not in sentinels}

    @cached_property
    def special_ids(self) -> dict[str, int]:
        return {token.content: number for number, token in self.specials.items()}

    @cached_property
    def added_ids(self) -> dict[str, int]:
        """Of all added tokens, special or not."""
        return {token.content: number for number, token in self._backend.get_added_tokens_decoder().items()}

    @cached_property
    def special_spelling(self) -> re.Pattern[str]:
        return any_of(list(self.special_ids))

    @property
    def alias_encoder(self) -> AliasEncoder:
        if not self._alias_encoders:
            encoder = self._encoder(recognised=self.sentinel_ids)
            conventions.prepend_spaces(encoder, self.usage.prepend_scheme)
            self._alias_encoders.append(AliasEncoder(encoder, self.specials))
        return self._alias_encoders[0]

    def encode(self, texts: Iterable[str]) -> list[list[int]]:
        """Adds no BOS or EOS. Text that looks like a control token stays text."""
        return _encode(self._text_encoder, as_texts("texts", texts))

    def encode_prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """As `encode`, but <extra_id_N> is a sentinel."""
        has_sentinels = self.sentinel_ids and any(backends.SENTINEL.search(text) for text in texts)
        texts = [self.space_sentinels(text) for text in texts]
        return _encode(self._prompt_encoder if has_sentinels else self._text_encoder, texts)

    def encode_with_special_tokens(self, texts: Sequence[str]) -> list[list[int]]:
        """As `encode_prompts`, but every special token that a text spells is that token."""
        return self.encode_marked([self.mark_special_tokens(text) for text in texts])

    def mark_special_tokens(self, text: str) -> str:
        """For `encode_marked` in this process. The result can be joined with other text, but not cut within a mark."""
        return self.special_spelling.sub(lambda match: alias(self.special_ids[match[0]]), text)

    def encode_marked(self, texts: Sequence[str]) -> list[list[int]]:
        """As `encode_prompts`, but the special tokens that were marked are those tokens."""
        if not any(map(has_an_alias, texts)):
            return self.encode_prompts(texts)
        aliased = self.alias_encoder
        marked = iter(_encode(aliased.encoder, [self.space_sentinels(text) for text in texts if has_an_alias(text)]))
        others = iter(self.encode_prompts([text for text in texts if not has_an_alias(text)]))
        return [aliased.real_ids(next(marked)).tolist() if has_an_alias(text) else next(others) for text in texts]

    def space_sentinels(self, text: str) -> str:
        """Where the sentinels are ordinary pieces, each begins with a space."""
        return _SENTINEL_WITH_NO_SPACE_BEFORE.sub(r" \g<0>", text) if self._sentinels_are_pieces else text

    def decode(self, ids: Any, *, specials: bool = False, clean_up: bool = True) -> str:
        """Without `clean_up`, a space before punctuation stays even if the model's settings ask to drop it."""
        decoder = self._backend if clean_up else self._verbatim_decoder
        ids = as_ids("ids", ids)
        if self._sentinels_are_pieces and not specials:
            sentinels = set(self.sentinel_ids)
            ids = [token for token in ids if token not in sentinels]
        return decoder.decode(ids, skip_special_tokens=not specials)

    def unknown_parts(self, text: str) -> list[str]:
        """The parts of `text` that the vocabulary lacks, one for each unknown token."""
        encoding = self._text_encoder.encode(text, add_special_tokens=False)
        tokens = zip(encoding.ids, encoding.offsets, strict=True)
        return [text[start:end] for token, (start, end) in tokens if token == self.unk_id]

    def with_usage(self, **changes: Any) -> "Tokenizer":
        """A copy with these fields of `usage` changed. It shares the encoders, which do not depend on them."""
        copy = object.__new__(Tokenizer)
        vars(copy).update(vars(self), usage=dataclasses.replace(self.usage, **changes))
        return copy

    def with_stop_ids(self, ids: Iterable[int]) -> "Tokenizer":
        """A copy that also has these, and has them first."""
        stop_ids = tuple(dict.fromkeys([*ids, *self.usage.stop_ids]))
        return self.with_usage(stop_ids=() if stop_ids == (self.eos_id,) else stop_ids)

    def with_sentinels(self, sentinels: int = SENTINELS) -> "Tokenizer":
        """A copy with so many sentinels after its last id, if it has none."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        if not self.sentinel_ids:
            # Where a word's token holds the space before it, the sentinel that stands for the word takes the space.
            lstrip = len(self.encode(["a a"])[0]) < 3
            names = [f"<extra_id_{number}>" for number in reversed(range(sentinels))]
            backend.add_special_tokens([tokenizers.AddedToken(name, lstrip=lstrip, special=True) for name in names])
        return Tokenizer(backend, self._roles, self.usage)

    def for_encoder_decoder(self, sentinels: int = SENTINELS) -> "Tokenizer":
        """A copy with T5's conventions: sentinels if there are none, and, in transformers, EOS after each text."""
        backend = self.with_sentinels(sentinels)._backend
        eos = self._roles["eos_token"]
        backend.post_processor = processors.TemplateProcessing(
            single=["$A", eos], pair=["$A", eos, "$B", eos], special_tokens=[(eos, self.eos_id)]
        )
        return Tokenizer(backend, self._roles, self.usage)

    def for_export(self) -> "Tokenizer":
        """One whose tokenizer.json, taken as it stands, gives a conversation our ids."""
        if not (self.usage.prepend_scheme and self.usage.templates):
            return self
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        conventions.prepend_spaces(backend, self.usage.prepend_scheme)
        return Tokenizer(backend, self._roles, dataclasses.replace(self.usage, prepend_scheme=None))

    def save(self, folder: Path) -> None:
        """Writes files that `load_tokenizer` and transformers' AutoTokenizer both read."""
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # The one class that takes tokenizer.json as it stands.
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **self.template_variables,
            **{f"{role}_id": self._backend.token_to_id(self._roles[role]) for role in self.usage.unnamed_roles},
            **self.usage.settings(),
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_text(backends.to_json(backends.spec_of(self._backend)), encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")

    @cached_property
    def _text_encoder(self) -> tokenizers.Tokenizer:
        if isinstance(self._backend.model, models.Unigram):
            return self._encoder(recognised=())
        self._backend.encode_special_tokens = True
        return self._backend

    @cached_property
    def _prompt_encoder(self) -> tokenizers.Tokenizer:
        return self._encoder(recognised=self.sentinel_ids)

    @cached_property
    def _verbatim_decoder(self) -> tokenizers.Tokenizer:
        return backends.without_clean_up(self._backend)

    def _encoder(self, recognised: Collection[int]) -> tokenizers.Tokenizer:
        return backends.recognising(self._backend, self.sentinel_ids, set(recognised))


def _find_sentinels(backend: tokenizers.Tokenizer) -> tuple[int, ...]:
    """The ids of <extra_id_0>, <extra_id_1> and so on, as far as they go."""
    # In mT5's vocabulary, and in those that T5X's models use, each is an ordinary piece with a space before it.
    are_pieces = backend.token_to_id("<extra_id_0>") is None and isinstance(backend.model, models.Unigram)
    space = "▁" if are_pieces else ""
    ids: list[int] = []
    while (token := backend.token_to_id(f"{space}<extra_id_{len(ids)}>")) is not None:
        ids.append(token)
    return tuple(ids)


def _find_prefix(backend: tokenizers.Tokenizer) -> tuple[int, ...]:
    """The ids that the tokenizer puts before a text, such as BOS."""
    probe = backend.encode("a")
    if 0 not in probe.sequence_ids:  # The text's own tokens are sequence 0.
        return ()
    return tuple(probe.ids[: probe.sequence_ids.index(0)])


def _encode(encoder: tokenizers.Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    try:
        if len(texts) == 1:  # Does not queue behind a large batch in the library's thread pool.
            return [encoder.encode(texts[0], add_special_tokens=False).ids]
        return [encoding.ids for encoding in encoder.encode_batch_fast(list(texts), add_special_tokens=False)]
    except (TypeError, UnicodeEncodeError):
        for text in texts:
            if half := re.search(r".{0,30}[\ud800-\udfff]", text):
                raise UserError(f"The text {half[0]!a} is not valid Unicode. Save or type it as UTF-8.") from None
        raise


def load_tokenizer(source: str | AnyPath) -> Tokenizer:
    """From a model's folder or Hub id, prepared data, a tokenizer.json or a SentencePiece file."""
    path = files.find_model_file(source)
    if path.is_dir():
        return _load_byt5(path)
    settings = files.read_all_settings(path.parent) if path.name in files.MODEL_FILES else {}
    content = files.read(path)
    try:
        if path.suffix.lower() == ".json":
            backend = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
        else:
            from llm_jax.tokenizers import sentencepiece_model

            backend, roles = sentencepiece_model.convert(content, add_bos=settings.get("add_bos_token"))
            settings = roles | settings
    except Exception as error:  # The library raises the bare class.
        raise UserError(
            f"{path} is not a whole tokenizer.json or SentencePiece model ({error}). Copy or download it again."
        ) from None
    family = str(settings.get("tokenizer_class") or settings.get("model_type")).lower()
    conventions.follow_transformers(backend, family, clean_up=settings.get("clean_up_tokenization_spaces") is True)
    listed = files.read_added_tokens(path.parent, settings) if path.name in files.MODEL_FILES else {}
    is_t5 = family.startswith(conventions.T5_FAMILIES)
    tokenizer = _with_added_tokens(backend, listed, path.parent, settings, is_t5)
    return _with_usage(tokenizer, path.parent, settings, family) if path.name in files.MODEL_FILES else tokenizer


def byt5_tokenizer() -> Tokenizer:
    """That of the released models."""
    backend = byte_vocabulary.byt5_backend()
    added_tokens.add(backend, byte_vocabulary.byt5_sentinels({}))
    return Tokenizer(backend, byte_vocabulary.ROLES).for_encoder_decoder()


def _load_byt5(folder: AnyPath) -> Tokenizer:
    settings = files.read_all_settings(folder)
    listed = files.read_added_tokens(folder, settings)
    tokenizer = _with_added_tokens(byte_vocabulary.byt5_backend(), listed, folder, settings, is_t5=False)
    return _with_usage(tokenizer.for_encoder_decoder(sentinels=0), folder, settings, "byt5")


def _with_usage(tokenizer: Tokenizer, folder: AnyPath, settings: dict[str, Any], family: str) -> Tokenizer:
    roles = tokenizer._roles
    added = tokenizer._backend.get_added_tokens_decoder().values()
    usage = read_usage(folder, settings, roles, {token.content for token in added if token.special})
    if usage.templates and not family.startswith(conventions.FAMILIES_WITH_DEFAULT_NAMES):
        unnamed = tuple(role for role in roles if role not in settings and role != "eos_token")
        usage = dataclasses.replace(usage, unnamed_roles=unnamed)
    if scheme := conventions.llamas_prepend_scheme(tokenizer._backend, settings):
        usage = dataclasses.replace(usage, prepend_scheme=scheme)
    return tokenizer.with_usage(**vars(usage))


def _with_added_tokens(
    backend: tokenizers.Tokenizer, listed: added_tokens.Listed, folder: AnyPath, settings: dict[str, Any], is_t5: bool
) -> Tokenizer:
    # Some models list a padding token that their embedding has no row for.
    rows = settings.get("vocab_size")
    past_the_model = {number: token for number, token in listed.items() if isinstance(rows, int) and number >= rows}
    waiting = {number: token for number, token in listed.items() if number not in past_the_model}
    if is_t5 and backend.token_to_id("<extra_id_0>") is None:
        # The sentinels may be listed or not, and other tokens may come before or after them.
        others = {number: token for number, token in waiting.items() if not backends.SENTINEL.fullmatch(token.content)}
        waiting = added_tokens.add(backend, others)
        backend = Tokenizer(backend, conventions.find_roles(backend, settings)).for_encoder_decoder()._backend
    left_out = added_tokens.add(backend, waiting) | past_the_model
    lacking = [number for number, token in left_out.items() if backend.token_to_id(token.content) != number]
    if lacking:
        first = min(lacking)
        terminal.warn(
            f"{len(lacking):,} of the added tokens in {folder} are left out, such as "
            f"{left_out[first].content!r:.60} with id {first:,}: their ids do not go on from the vocabulary's, or lie "
            "past the model's."
        )
    return Tokenizer(backend, conventions.find_roles(backend, settings))
