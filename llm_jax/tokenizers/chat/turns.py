"""Finds the assistant's turns in a rendered conversation.

A turn is what the model has to write: from the end of the generation prompt to the end of the closing token. Rendering
each prefix of the conversation would take quadratic time, and fails for a template that treats the last turn
differently. So the conversation is rendered once more, with marks around the contents.
"""

import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llm_jax.tokenizers.chat import marks
from llm_jax.tokenizers.chat.marks import CONTENT_END, CONTENT_START
from llm_jax.tokenizers.chat.messages import Conversation, Message
from llm_jax.tokenizers.chat.rendering import Job, Rejection
from llm_jax.tokenizers.special_tokens import any_of

Span = tuple[int, int]
Places = dict[tuple[str, int], int]  # in the text, by the kind of a mark and the number of its turn
Render = Callable[[Sequence[Job]], list[str | Rejection]]

_MARK = marks.pattern(CONTENT_START, CONTENT_END)


class Frame(NamedTuple):
    """What a template writes around an assistant's turn."""

    prompt: str | None = None  # from the end of the user's content to where the model begins
    header: str = ""  # the end of that: the generation prompt alone
    lead: str = ""  # from there to the content
    closing_tokens: tuple[str, ...] = ()  # of the last turn and of earlier ones
    closing_text: str = ""  # what follows every turn's content, for a template that has no such token


def find_frame(render: Render, special_token: re.Pattern[str]) -> Frame:
    """From a sample conversation. The frame is empty if the template takes none."""
    question, answer = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}
    for opening in ([], [{"role": "system", "content": "Be brief."}]):
        sample = with_marks([*opening, question, answer, question, answer])
        asked = sample[: len(opening) + 1]
        prompted, unprompted, whole = render([Job(asked, True), Job(asked, False), Job(sample, False)])
        if isinstance(prompted, str) and isinstance(unprompted, str) and isinstance(whole, str):
            return _frame_of(prompted, unprompted, whole, len(opening), special_token)
    return Frame()


def _frame_of(prompted: str, unprompted: str, whole: str, question: int, special_token: re.Pattern[str]) -> Frame:
    """From the sample up to its first `question`, with and without the generation prompt, and from all of it."""
    prompt = _after(prompted, question)
    before_answer = _after(whole, question)
    after_earlier, after_last = _after(whole, question + 1), _after(whole, question + 3)
    if prompt is None or before_answer is None or after_earlier is None or after_last is None:
        # The template does not let the marks through.
        closing = special_token.search(whole, len(prompted)) if whole.startswith(prompted) else None
        return Frame(closing_tokens=(closing[0],) if closing else ())
    lead = before_answer.removeprefix(prompt) if before_answer.startswith(prompt) else ""
    lacks_generation_prompt = prompted == unprompted and lead.strip()
    if lacks_generation_prompt:
        prompt, lead = before_answer, ""
    header = prompted.removeprefix(unprompted) if prompted.startswith(unprompted) else ""
    last, earlier = special_token.search(after_last), special_token.search(after_earlier)
    tokens = [match[0] for match in (last, earlier) if match] if last else []
    closing_text = os.path.commonprefix([after_earlier, after_last]).strip()  # noqa: RUF071
    return Frame(prompt, header, lead, tuple(dict.fromkeys(tokens)), closing_text)


def with_marks(messages: Conversation) -> list[Message]:
    """The marks stand within a content's outer whitespace, so that a template can still trim it."""
    marked = []
    for number, message in enumerate(messages):
        content = message.get("content")
        if content is None or message["role"] not in ("user", "assistant"):
            marked.append(message)
            continue
        end = len(content.rstrip())
        start = end - len(content.strip())
        core = marks.mark(CONTENT_START, number) + content[start:end] + marks.mark(CONTENT_END, number)
        marked.append({**message, "content": content[:start] + core + content[end:]})
    return marked


def find_marks(text: str, marked_text: str | Rejection) -> Places | None:
    """None if the template wrote something else because of the marks."""
    if isinstance(marked_text, Rejection) or _MARK.sub("", marked_text) != text:
        return None
    matches = enumerate(_MARK.finditer(marked_text))
    return {(match[1], int(match[2])): match.start() - earlier * len(match[0]) for earlier, match in matches}


def find_questions(messages: Conversation, places: Places) -> list[Span]:
    """The user's contents. Empty if the template did not let all their marks through."""
    numbers = [number for number, message in enumerate(messages) if message["role"] == "user"]
    if not all((kind, number) in places for number in numbers for kind in (CONTENT_START, CONTENT_END)):
        return []
    spans = [(places[CONTENT_START, number], places[CONTENT_END, number]) for number in numbers]
    return spans if _in_order(spans) else []


class TurnFinder:
    def __init__(self, frame: Frame, stop_tokens: Sequence[str]) -> None:
        self._frame = frame
        self._closing_token = any_of([*frame.closing_tokens, *stop_tokens])

    def by_marks(self, messages: Conversation, text: str, places: Places) -> list[Span] | None:
        """None if the template did not let the marks through."""
        spans = []
        earliest = 0
        for number, message in enumerate(messages):
            earliest = places.get((CONTENT_END, number - 1), earliest)
            if message["role"] != "assistant":
                continue
            content_end = places.get((CONTENT_END, number))
            if content_end is None:
                return None
            start = self._start(messages, number, text, places, earliest)
            if start is None:
                return None
            next_turn = places.get((CONTENT_START, number + 1), len(text))
            spans.append((start, self._end(text, content_end, next_turn) or content_end))
        return spans if _in_order(spans) else None

    def by_prefixes(self, messages: Conversation, text: str, render: Render) -> list[Span] | None:
        """None if the conversation does not begin as its prompts do."""
        spans = []
        for number, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            prompt, answered = render([Job(messages[:number], True), Job(messages[: number + 1], False)])
            if not isinstance(prompt, str) or not isinstance(answered, str) or not text.startswith(prompt):
                return None
            content = message.get("content", "").strip()
            place = text.find(content, len(prompt), len(answered))
            content_end = place + len(content) if place >= 0 else len(prompt)
            end = self._end(text, content_end, len(answered))
            spans.append((len(prompt), end or len(answered.rstrip())))
        return spans if _in_order(spans) else None

    def _start(self, messages: Conversation, number: int, text: str, places: Places, earliest: int) -> int | None:
        """`earliest` is the end of the last content before this turn that has marks."""
        prompt, header = self._frame.prompt, self._frame.header
        content_start = places.get((CONTENT_START, number))
        latest = places[CONTENT_END, number] if content_start is None else content_start
        follows_the_user = number > 0 and messages[number - 1]["role"] == "user"
        question_end = places.get((CONTENT_END, number - 1)) if follows_the_user else None
        if prompt is not None and question_end is not None:
            question = messages[number - 1]["content"]
            trailing_space = question[len(question.rstrip()) :]
            for expected in (trailing_space + prompt, prompt):
                if text.startswith(expected, question_end):
                    return min(question_end + len(expected), latest)
        if header.strip() and (place := text.rfind(header, earliest, latest)) >= 0:
            return place + len(header)
        if content_start is not None:
            content = messages[number]["content"]
            leading_space = content[: len(content.rstrip()) - len(content.strip())]
            is_trimmed = not text.endswith(leading_space, 0, content_start)
            return content_start if is_trimmed else content_start - len(leading_space)
        if prompt is not None and question_end is not None:
            # The template has cut the content's start off, such as its reasoning, and the prompt's end with it.
            written = text[question_end : question_end + len(prompt)]
            return question_end + len(os.path.commonprefix([prompt, written]))  # noqa: RUF071
        return None

    def _end(self, text: str, content_end: int, limit: int) -> int | None:
        if token := self._closing_token.search(text, content_end, limit):
            return token.end()
        closing_text = self._frame.closing_text
        place = text.find(closing_text, content_end, limit) if closing_text else -1
        return place + len(closing_text) if place >= 0 else None


def _after(marked_text: str, number: int) -> str | None:
    """From the end of this turn's content to the next mark."""
    _, found, rest = marked_text.partition(marks.mark(CONTENT_END, number))
    return _MARK.split(rest)[0] if found else None


def _in_order(spans: list[Span]) -> bool:
    places = [place for span in spans for place in span]
    return places == sorted(places)
