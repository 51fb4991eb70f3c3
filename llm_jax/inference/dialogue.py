"""A conversation that goes on: its history, held within the model's length, and each answer as it is written."""

import itertools
from collections.abc import Generator, Iterable, Iterator

from llm_jax import terminal
from llm_jax.inference.chat import encode_chats
from llm_jax.inference.language_model import LanguageModel
from llm_jax.inference.options import Options
from llm_jax.tokenizers.chat.encoder import ChatEncoder
from llm_jax.tokenizers.chat.messages import Message
from llm_jax.tokenizers.tokenizer import Tokenizer

ANSWER_TOKENS = 512  # at most, by default


class Dialogue:
    def __init__(self, lm: LanguageModel, encoder: ChatEncoder, opening: list[Message], options: Options) -> None:
        """`opening` is the system turn, or nothing. It is never dropped."""
        self._config, self._encoder, self._opening, self._options = lm.config, encoder, opening, options
        self._writer = lm.writer(stop_ids=encoder.tokenizer.stop_ids)
        self._turn_numbers = itertools.count()  # so that each answer has its own draws
        self.history: list[Message] = []  # the user's and the assistant's turns, in turn
        self.was_cut = False  # whether the last answer reached its limit

    def answer(self, question: str) -> Generator[str, None, None]:
        """Pieces of text. The history gets what was taken of them, and is unchanged if the question is refused."""
        turn = {"role": "user", "content": question}
        prompt, limit = self._make_room(turn)
        ids: list[int] = []

        def tokens() -> Iterator[int]:
            for token in self._writer.write(prompt, limit, self._options, next(self._turn_numbers)):
                ids.append(token)
                yield token

        pieces = whole_characters(self._encoder.tokenizer, tokens())
        first = next(pieces)  # It may yet be refused, for want of memory.
        text = ""
        try:
            for piece in itertools.chain([first], pieces):
                text += piece
                yield piece
        finally:
            self.was_cut = len(ids) == limit
            content = text.removeprefix(self._encoder.answer_lead)  # The template writes that again.
            self.history += [turn, {"role": "assistant", "content": content}]

    def _make_room(self, turn: Message) -> tuple[list[int], int]:
        """Drops the oldest exchanges until the answer has room. Gives the prompt, and the answer's most tokens."""
        config, longest = self._config, self._config.max_length
        wanted = self._options.max_new_tokens
        (alone,) = encode_chats(config, self._encoder, [[*self._opening, turn]], wanted)
        if config.encoder_decoder:
            limit = wanted or min(ANSWER_TOKENS, longest)
            reserved = 0
        else:
            limit = wanted or ANSWER_TOKENS
            reserved = wanted or max(min(ANSWER_TOKENS, longest // 4), 1)
        prompt, dropped = alone, len(self.history)
        for start in range(0, len(self.history), 2):
            (longer,) = self._encoder.prompts([[*self._opening, *self.history[start:], turn]])
            if len(longer) + reserved <= longest:
                prompt, dropped = longer, start
                break
        if dropped:
            what = "exchange is" if dropped == 2 else f"{dropped // 2} exchanges are"
            terminal.note(f"The model takes at most {longest:,} tokens, so the oldest {what} dropped.")
            del self.history[:dropped]
        return prompt, limit if config.encoder_decoder else min(limit, longest - len(prompt))


def whole_characters(tokenizer: Tokenizer, tokens: Iterable[int]) -> Iterator[str]:
    """A piece of text for each token, and a last one. A character of several tokens waits for its last."""
    ids = []
    text = ""
    shown = 0
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids, clean_up=False)  # Cleaning up would take back a space that is already shown.
        piece = text.rstrip("\ufffd")[shown:]
        shown += len(piece)
        yield piece
    yield text[shown:]
