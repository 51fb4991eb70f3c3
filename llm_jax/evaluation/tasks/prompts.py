"""A task's rows as ids that fit the model. No weights are needed, so what cannot work is refused before they load."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from llm_jax.data.readers.tasks import Example, encode_pairs, for_decoder
from llm_jax.errors import UserError
from llm_jax.evaluation.tasks.shots import Shots, solved
from llm_jax.evaluation.unknown_tokens import UnknownTokens
from llm_jax.models.config import ModelConfig
from llm_jax.tokenizers.tokenizer import Tokenizer

Pair = tuple[list[int], list[int]]

_ROWS_AT_ONCE = 64  # The tokenizer holds some hundred bytes for each token that it is working on.
_CHARACTERS_A_TOKEN = 8  # More than most text has. It is only a first guess.
_SPARE_TOKENS = 64  # Next to a cut in a text, its tokens may differ from the whole text's.


class Prompts(NamedTuple):
    pairs: list[Pair]  # Each context, and the target that is scored after it, if any.
    prefix: list[int]  # The shots, with which most contexts begin.
    protocol: list[str]


@dataclasses.dataclass(frozen=True)
class PromptEncoder:
    config: ModelConfig
    tokenizer: Tokenizer
    shots: Shots
    length: int  # The most tokens the model reads at once.

    def for_generation(self, examples: Sequence[Example], max_new_tokens: int) -> Prompts:
        room = self.length if self.config.encoder_decoder else self.length - max_new_tokens
        self._check_shots(room)
        # A space at the prompt's end is left for the model, whose tokens begin with one.
        texts = ((self._context(example, example.input.rstrip(" ")), "") for example in examples)
        encoded = self._encode(texts)
        if self.config.encoder_decoder:
            return self._fit((context, [], room) for context, _ in encoded)
        return self._fit((context + rest, [], room) for context, rest in encoded)

    def for_likelihood(self, examples: Sequence[Example]) -> Prompts:
        """A pair for each row or, where there are choices, for each choice."""
        self._check_shots(self.length)
        rows = (row for row in examples for _ in _candidates(row))
        targets = (target for row in examples for target in _candidates(row))
        encoded = self._encode(pair for row in examples for pair in self._texts_to_score(row))
        return self._fit(
            (context, ids, self._room_before(row, target, ids))
            for row, target, (context, ids) in zip(rows, targets, encoded, strict=True)
        )

    def count_unknown(self, examples: Sequence[Example]) -> UnknownTokens:
        unknown = UnknownTokens(self.tokenizer)
        for example in examples:
            unknown.count("targets", example.place, self._shortened(example.target, keep_start=True))
            unknown.count("inputs", example.place, self._shortened(example.input, self._keeps_start))
        # Labels are the same choices in every row, and so each is counted once.
        other_choices = {choice: row for row in examples for choice in row.choices}
        for example in examples:
            other_choices.pop(example.target, None)
        for choice, row in other_choices.items():
            unknown.count("targets", row.place, self._shortened(choice, keep_start=True))
        return unknown

    @property
    def _bos(self) -> list[int]:
        return [] if self.config.encoder_decoder else list(self.tokenizer.prefix_ids)

    @property
    def _keeps_start(self) -> bool:
        return self.config.encoder_decoder and not self.shots.count

    def _check_shots(self, room: int) -> None:
        """Shots that no prompt could hold would be cut from every one, and the figure would not be of that many."""
        if not self.shots.count:
            return

        def overflows(shots: Sequence[Example]) -> bool:
            text = self._shortened("".join(map(solved, shots)), keep_start=True)
            return len(self._bos) + self._token_count(text) >= room

        shots = self.shots.before()
        if overflows(shots):
            fitting = bisect.bisect_left(range(len(shots)), True, key=lambda last: overflows(shots[: last + 1]))
            raise UserError(
                f"{len(shots):,} shots do not fit in a prompt of {room:,} tokens: it is full at shot {fitting + 1:,} "
                f"({shots[fitting].place}). Lower --shots to {fitting:,} or fewer, to leave room for the row itself."
            )

    def _texts_to_score(self, row: Example) -> Iterator[tuple[str, str]]:
        context = self._context(row, row.input)
        for target in _candidates(row):
            if not self.config.encoder_decoder:
                _, target = for_decoder(dataclasses.replace(row, target=target))
            # Only a target that is then refused is shortened.
            yield context, self._shortened(target, keep_start=True, tokens=self.config.max_length)

    def _room_before(self, row: Example, target: str, ids: list[int]) -> int:
        encoder_decoder = self.config.encoder_decoder
        longest = self.config.max_length if encoder_decoder else self.length - len(self._bos)
        if not target or not 0 < len(ids) <= longest:
            raise UserError(
                f"{row.place}: the target {target!r:.60}, after {row.input[-60:]!r}, cannot be scored: "
                f"it should have 1 to {longest:,} tokens. Correct or remove that row."
            )
        return self.length if encoder_decoder else self.length - (len(ids) - 1)  # The last target is not read.

    def _context(self, row: Example, text: str) -> str:
        return self._shortened(self.shots.text(row) + text, self._keeps_start)

    def _shortened(self, text: str, keep_start: bool, tokens: int | None = None) -> str:
        """The start or the end of a huge text: still more than the model reads, but quick to tokenise."""
        enough = (tokens or self.length) + _SPARE_TOKENS
        size = _CHARACTERS_A_TOKEN * enough
        while size < len(text):
            part = text[:size] if keep_start else text[-size:]
            if self._token_count(part) > enough:
                return part
            size *= 2
        return text

    def _token_count(self, text: str) -> int:
        return len(self.tokenizer.encode_marked([text])[0])

    def _encode(self, texts: Iterator[tuple[str, str]]) -> Iterator[Pair]:
        while block := list(itertools.islice(texts, _ROWS_AT_ONCE)):
            yield from encode_pairs(self.tokenizer, block, encoder_decoder=self.config.encoder_decoder)

    def _fit(self, rows: Iterable[tuple[list[int], list[int], int]]) -> Prompts:
        """Cuts the context of each (context, target, room) to its room, and says what it did."""
        bos = self._bos
        prefix: list[int] = []
        if self.shots.count and not self.config.encoder_decoder:
            ((prefix, _),) = encode_pairs(self.tokenizer, [(self.shots.text().rstrip(), "")], encoder_decoder=False)
        pairs = []
        cut = 0
        for context, target, room in rows:
            excess = len(context) - room
            if excess > 0:
                cut += 1
                if self._keeps_start:
                    eos = context[-1]
                    context = [*context[: room - 1], eos]
                else:
                    context = bos + context[len(bos) + excess :]
            pairs.append((context, target))
        if self.config.encoder_decoder:
            protocol = ["tokens: EOS after input and target"]
        else:
            protocol = ["tokens: a BOS" if bos else "tokens: no BOS"]
        if cut:
            side = "end" if self._keeps_start else "start"
            protocol.append(f"cut: {cut:,} of {len(pairs):,} prompts lost their {side}, to fit {self.length:,} tokens")
        return Prompts(pairs, prefix, protocol)


def _candidates(row: Example) -> tuple[str, ...]:
    return row.choices or (row.target,)
