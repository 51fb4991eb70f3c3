"""Scores conversations by the loss on the assistant's turns, from the same ids as training."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from llm_jax.data.readers.chat.kind import Chat
from llm_jax.data.readers.chat.messages import Message
from llm_jax.data.readers.row import Row
from llm_jax.data.readers.tables import no_rows
from llm_jax.data.readers.task_kind import EncodedExample, Room
from llm_jax.errors import UserError
from llm_jax.evaluation.result import Evaluation, Progress
from llm_jax.evaluation.tasks.job import Job, Options, Selection
from llm_jax.evaluation.unknown_tokens import UnknownTokens
from llm_jax.inference.language_model import LanguageModel
from llm_jax.models.config import ModelConfig
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.chat.templates import with_chat_template
from llm_jax.tokenizers.tokenizer import Tokenizer


class ScoredChat:
    takes_shots = False
    generates = False
    uses_chat_template = True

    def __init__(self, chat: Chat, name: str) -> None:
        self._chat = chat

    def read(
        self, files: Sequence[AnyPath], selection: Selection, shot_files: Sequence[AnyPath], needs_labels: bool
    ) -> "ChatRows":
        rows = list(itertools.islice(self._chat.read_rows(files), selection.limit))
        if not rows:
            raise no_rows(files)
        return ChatRows(self._chat, rows, [self._chat.task.conversation(row) for row in rows])


class ChatRows(NamedTuple):
    chat: Chat
    rows: list[Row]
    conversations: list[list[Message]]

    def job(self, config: ModelConfig, tokenizer: Tokenizer, length: int, options: Options) -> Job["ChatScorer"]:
        own = "the model's own" if tokenizer.usage.templates else "plain, since the model has none"
        protocol = [f"chat template: {options.chat_template or own}"]
        tokenizer = with_chat_template(tokenizer, options.chat_template, encoder_decoder=config.encoder_decoder)
        room = Room(length, config.max_length if config.encoder_decoder else None)
        examples = []
        cut = 0
        encoded = self.chat.encode_each(
            self.rows, self.conversations, tokenizer, config.encoder_decoder, bool(config.prefix_lm)
        )
        for whole in encoded:
            fitted = [
                each if room.holds(len(each.input), len(each.target)) else self.chat.cut(each, room, tokenizer)
                for each in whole
            ]
            cut += fitted != whole
            examples.append([each for each in fitted if each])
        if not any(examples):
            raise UserError(f"No conversation has an answer within its first {length:,} tokens. Raise the length.")
        if config.encoder_decoder or config.prefix_lm:
            protocol.append("turns: each answer is scored alone, with all before it as the input")
        if cut:
            protocol.append(
                f"cut: {cut:,} of {len(examples):,} conversations, to fit {length:,} tokens; "
                f"{examples.count([]):,} of them have nothing left to score"
            )
        return Job(ChatScorer(self.conversations, examples), self._count_unknown(tokenizer), protocol)

    def _count_unknown(self, tokenizer: Tokenizer) -> UnknownTokens:
        unknown = UnknownTokens(tokenizer)
        for row, messages in zip(self.rows, self.conversations, strict=True):
            for message in messages:
                unknown.count("targets" if message.is_learned else "inputs", row.place, message.content)
        return unknown


@dataclasses.dataclass(frozen=True)
class ChatScorer:
    conversations: list[list[Message]]
    examples: list[list[EncodedExample]]  # of each conversation

    def figure_names(self) -> list[str]:
        return ["loss", "perplexity", "token_accuracy"]

    def content(self) -> object:
        return self.conversations

    def with_fixed_shapes(self) -> "ChatScorer":
        return self

    def run(self, lm: LanguageModel, progress: Progress) -> Evaluation:
        pairs = [(example.input, example.target) for examples in self.examples for example in examples]
        scores = iter(lm.score_ids(pairs, on_progress=lambda done: progress(done / len(pairs))))
        records: list[dict[str, Any]] = []
        predicted = 0
        for messages, examples in zip(self.conversations, self.examples, strict=True):
            record: dict[str, Any] = {"tokens": 0, "log_likelihood": 0.0}
            for example, score in zip(examples, scores, strict=False):
                learned = np.array(example.learned or [True] * len(example.target), bool)
                record["tokens"] += int(learned.sum())
                record["log_likelihood"] += float(score.log_probs[learned].sum(dtype=np.float64))
                predicted += int(score.greedy[learned].sum())
            records.append({"messages": [message.for_template() for message in messages]} | record)
        tokens = sum(record["tokens"] for record in records)
        loss = -math.fsum(record["log_likelihood"] for record in records) / tokens
        figures = {"loss": loss, "perplexity": float(np.exp(loss)), "token_accuracy": predicted / tokens}
        definitions = [
            f"loss: nats per token over the assistant's {tokens:,} tokens, which include each turn's closing token",
            "token_accuracy: the share of them that the model finds likeliest",
        ]
        return Evaluation(figures, definitions, records, counts={"tokens": tokens})
