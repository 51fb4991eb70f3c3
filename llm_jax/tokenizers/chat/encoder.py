"""Conversations to ids: those of transformers' `apply_chat_template`, but special tokens in a content stay text."""

import bisect
import hashlib
import itertools
import json
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from llm_jax.errors import UserError
from llm_jax.tokenizers.chat import marks
from llm_jax.tokenizers.chat.messages import Conversation, ConversationError, checked
from llm_jax.tokenizers.chat.rendering import Job, Rejection, Template
from llm_jax.tokenizers.chat.turns import (
    Frame,
    Places,
    Span,
    TurnFinder,
    find_frame,
    find_marks,
    find_questions,
    with_marks,
)
from llm_jax.tokenizers.special_tokens import alias, any_of
from llm_jax.tokenizers.tokenizer import Tokenizer

_CONVERSATIONS_AT_ONCE = 64
_HIDDEN_TOKEN = marks.pattern(marks.SPECIAL_TOKEN)
_SURROGATE = re.compile(r"[\ud800-\udfff]")

_Find = Callable[[Conversation, str, Places | None, int], list[Span]]


class Encoded(NamedTuple):
    ids: np.ndarray  # int32
    answers: list[Span]  # ids[start:end] is an assistant's turn with its closing token

    @property
    def mask(self) -> np.ndarray:
        """True at the assistant's tokens."""
        mask = np.zeros(len(self.ids), bool)
        for start, end in self.answers:
            mask[start:end] = True
        return mask


class Exchange(NamedTuple):
    """An assistant's turn, and the prompt that it answers."""

    history: list[int]
    answer: list[int]  # with EOS
    questions: list[int]  # where each of the user's contents starts in `history`; empty if the template hides that


class ChatEncoder:
    """Each method takes many conversations, and raises a ConversationError with the index of one that is at fault.

    With `special_tokens`, those that a content spells are tokens too.
    """

    def __init__(self, tokenizer: Tokenizer, *, encoder_decoder: bool = False, special_tokens: bool = False) -> None:
        if tokenizer.chat_template is None:
            raise UserError("This tokenizer has no chat template.")
        self.tokenizer = tokenizer
        self.encoder_decoder = encoder_decoder
        self.special_tokens = special_tokens
        self._template = Template(tokenizer.chat_template, tokenizer.template_variables, tokenizer.usage.date)

    def __getstate__(self) -> dict[str, Any]:
        """Without what is cached, which holds this process's aliases."""
        return {name: vars(self)[name] for name in ("tokenizer", "encoder_decoder", "special_tokens", "_template")}

    @cached_property
    def fingerprint(self) -> str:
        """Equal for encoders that give conversations the same ids and the same turns."""
        tokenizer = self.tokenizer
        specials = [(number, token.content, token.lstrip, token.rstrip) for number, token in tokenizer.specials.items()]
        vocabulary = [tokenizer.fingerprint, specials, tokenizer.sentinel_ids, sorted(tokenizer.stop_ids)]
        parts = [vocabulary, tokenizer.usage.prepend_scheme, self._template, self.encoder_decoder, self.special_tokens]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]

    @property
    def closing_ids(self) -> tuple[int, ...]:
        """The tokens with which the template ends an assistant's turn."""
        frame, added = self._frame, self.tokenizer.added_ids
        if frame.closing_text in added:  # Some models do not list theirs as special.
            return (added[frame.closing_text],)
        ids = {alias(number): number for number in self.tokenizer.specials}
        return tuple(ids[token] for token in frame.closing_tokens)

    @property
    def answer_lead(self) -> str:
        """What the template writes between the generation prompt and an answer's content, such as a space."""
        return self._frame.lead

    def conversations(self, conversations: Sequence[Conversation]) -> list[Encoded]:
        """Whole, with no generation prompt: what a decoder is trained on."""
        encoded = []
        for group in self._groups(conversations):
            encoded += self._encode_with_spans(list(group.items()), self._find_answers, generation_prompt=False)
        return encoded

    def prompts(self, conversations: Sequence[Conversation]) -> list[list[int]]:
        """With the generation prompt: what a model answers. An encoder's input ends in EOS."""
        prompts = []
        for group in self._groups(conversations):
            rendered = self._render([Job(messages, True) for messages in group.values()])
            texts = [self._restore(_accepted(text, index)) for index, text in zip(group, rendered, strict=True)]
            for encoding in self._encode(texts):
                prompts.append(self._as_input(self.tokenizer.alias_encoder.real_ids(encoding.ids).tolist()))
        return prompts

    def exchanges(self, conversations: Sequence[Conversation]) -> list[list[Exchange]]:
        """For an encoder-decoder, as in Flan: each assistant's turn, and as its input all that came before."""
        exchanges: list[list[Exchange]] = [[] for _ in conversations]
        for group in self._groups(conversations):
            turns = [
                (index, number)
                for index, messages in group.items()
                for number, message in enumerate(messages)
                if message["role"] == "assistant"
            ]
            for first in range(0, len(turns), _CONVERSATIONS_AT_ONCE):
                some = turns[first : first + _CONVERSATIONS_AT_ONCE]
                before = [(index, group[index][:number]) for index, number in some]
                histories = self._encode_with_spans(before, _find_questions, generation_prompt=True)
                contents = [group[index][number].get("content", "") for index, number in some]
                texts = [self._restore(self.tokenizer.mark_special_tokens(content)) for content in contents]
                answers = self.tokenizer.encode_marked(texts)
                for (index, _), (ids, questions), answer in zip(some, histories, answers, strict=True):
                    history, starts = self._as_input(ids.tolist()), [start for start, _ in questions]
                    exchanges[index].append(Exchange(history, [*answer, self.tokenizer.eos_id], starts))
        return exchanges

    @cached_property
    def _frame(self) -> Frame:
        return find_frame(self._render, any_of([alias(number) for number in self.tokenizer.specials]))

    @cached_property
    def _turn_finder(self) -> TurnFinder:
        return TurnFinder(self._frame, [alias(token) for token in self.tokenizer.stop_ids])

    def _groups(self, conversations: Sequence[Conversation]) -> Iterator[dict[int, Conversation]]:
        """A few at a time by their indices, checked, and with their special tokens hidden."""
        for start in range(0, len(conversations), _CONVERSATIONS_AT_ONCE):
            some = enumerate(conversations[start : start + _CONVERSATIONS_AT_ONCE], start)
            yield {index: self._hide(checked(conversation, index), index) for index, conversation in some}

    def _hide(self, value: Any, index: int) -> Any:
        """Puts a mark in the place of each special token, so that those in the rendered text are the template's."""
        if isinstance(value, Mapping):
            return {self._hide(key, index): self._hide(item, index) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide(item, index) for item in value]
        if not isinstance(value, str):
            return value
        if not value.isascii() and (half := _SURROGATE.search(value)):
            around = value[max(half.start() - 30, 0) : half.end()]
            raise ConversationError(f"The text {around!a} is not valid Unicode. Save or type it as UTF-8.", index)
        if self.special_tokens:
            return value
        spelling, ids = self.tokenizer.special_spelling, self.tokenizer.special_ids
        return spelling.sub(lambda match: marks.mark(marks.SPECIAL_TOKEN, ids[match[0]]), value)

    def _restore(self, text: str) -> str:
        specials = self.tokenizer.specials
        return self.tokenizer.space_sentinels(_HIDDEN_TOKEN.sub(lambda match: specials[int(match[2])].content, text))

    def _restore_with_spans(self, text: str, spans: list[Span]) -> tuple[str, list[Span]]:
        """Restoring changes the text's length, so the spans move."""
        cuts = [0, *itertools.chain.from_iterable(spans), len(text)]
        pieces = [self._restore(text[start:end]) for start, end in itertools.pairwise(cuts)]
        ends = list(itertools.accumulate(map(len, pieces)))
        return "".join(pieces), list(zip(ends[:-1:2], ends[1::2], strict=True))

    def _render(self, jobs: Sequence[Job]) -> list[str | Rejection]:
        mark = self.tokenizer.mark_special_tokens
        return [
            mark(result) if isinstance(result, str) else Rejection(self._restore(result.reason))  # It may quote a turn.
            for result in self._template.render(jobs)
        ]

    def _encode(self, texts: list[str]) -> list[tokenizers.Encoding]:
        """By one encoder, whether a text has special tokens or not, so that a prompt has the ids of training."""
        return self.tokenizer.alias_encoder.encoder.encode_batch(texts, add_special_tokens=False)

    def _encode_with_spans(
        self, conversations: list[tuple[int, Conversation]], find: _Find, *, generation_prompt: bool
    ) -> list[Encoded]:
        plain = self._render([Job(messages, generation_prompt) for _, messages in conversations])
        marked = self._render([Job(with_marks(messages), generation_prompt) for _, messages in conversations])
        texts, spans = [], []
        for (index, messages), rendered, marked_text in zip(conversations, plain, marked, strict=True):
            text = _accepted(rendered, index)
            found = find(messages, text, find_marks(text, marked_text), index)
            text, found = self._restore_with_spans(text, found)
            texts.append(text)
            spans.append(found)
        return [self._in_tokens(*pair) for pair in zip(self._encode(texts), spans, strict=True)]

    def _find_answers(self, messages: Conversation, text: str, places: Places | None, index: int) -> list[Span]:
        spans = None if places is None else self._turn_finder.by_marks(messages, text, places)
        if spans is None:
            spans = self._turn_finder.by_prefixes(messages, text, self._render)
        if spans is None:
            raise ConversationError(
                "The assistant's turns cannot be found in what the chat template makes of this conversation: it leaves "
                "one out, or rewrites both the contents and the earlier turns. Name another template.",
                index,
            )
        return spans

    def _in_tokens(self, encoding: tokenizers.Encoding, spans: list[Span]) -> Encoded:
        """A token belongs to a turn if any of its characters does."""
        ids = self.tokenizer.alias_encoder.real_ids(encoding.ids)
        offsets = encoding.offsets
        answers = []
        for start, end in spans:
            first = bisect.bisect_right(offsets, start, key=operator.itemgetter(1))
            last = bisect.bisect_left(offsets, end, key=operator.itemgetter(0))
            # A special token may take in the whitespace around it.
            if first < last - 1 and offsets[first][0] < start and int(ids[first]) in self.tokenizer.specials:
                first += 1
            answers.append((first, max(first, last)))
        return Encoded(ids, answers)

    def _as_input(self, ids: list[int]) -> list[int]:
        eos = [self.tokenizer.eos_id]
        return ids + eos if self.encoder_decoder and ids[-1:] != eos else ids


def _find_questions(messages: Conversation, text: str, places: Places | None, index: int) -> list[Span]:
    return find_questions(messages, places or {})


def _accepted(text: str | Rejection, index: int) -> str:
    if isinstance(text, Rejection):
        raise ConversationError(text.reason, index)
    return text
