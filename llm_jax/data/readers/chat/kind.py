"""Conversations as examples: whole for a causal model, and one for each answer where the history is an input."""

from collections.abc import Iterator, Sequence

from llm_jax.data.readers.chat.cutting import keep_first_turns, keep_last_turns
from llm_jax.data.readers.chat.messages import Message
from llm_jax.data.readers.chat.task import TEXT_KEYS, ChatTask
from llm_jax.data.readers.row import Row
from llm_jax.data.readers.tables import read_rows
from llm_jax.data.readers.task_kind import EncodedExample, EncodedRows, Remark, Room, TaskKind
from llm_jax.settings.yaml_files import read_yaml
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.chat.encoder import ChatEncoder, Encoded, Exchange
from llm_jax.tokenizers.chat.messages import ConversationError
from llm_jax.tokenizers.tokenizer import Tokenizer

_EMPTY = "a turn of the user's or the assistant's is empty. Such rows are kept"


def load_chat(path: AnyPath) -> "Chat":
    return Chat(ChatTask.parse(read_yaml(path, as_typed=TEXT_KEYS), str(path)))


class Chat(TaskKind):
    uses_chat_template = True

    def __init__(self, task: ChatTask) -> None:
        self.task = task

    def definition(self) -> object:
        return {"kind": self.task.kind} | self.task.model_dump(mode="json", exclude_defaults=True)

    def template(self, tokenizer: Tokenizer) -> object:
        return ChatEncoder(tokenizer).fingerprint

    def read_rows(self, paths: Sequence[AnyPath]) -> Iterator[Row]:
        for path in paths:
            yield from read_rows(path, self.task.columns)

    def texts(self, row: Row) -> list[str]:
        """With the roles, which a template spells."""
        return ["\n\n".join(f"{turn.role.capitalize()}:\n{turn.content}" for turn in self.task.conversation(row))]

    def encode(
        self, rows: Sequence[Row], tokenizer: Tokenizer, encoder_decoder: bool, prefix_lm: bool = False
    ) -> EncodedRows:
        conversations = [self.task.conversation(row) for row in rows]
        encoded = self.encode_each(rows, conversations, tokenizer, encoder_decoder, prefix_lm)
        remarks = [
            Remark(row.place, _EMPTY)
            for row, messages in zip(rows, conversations, strict=True)
            if any(message.role != "system" and not message.content.strip() for message in messages)
        ]
        return EncodedRows([example for examples in encoded for example in examples], remarks)

    def encode_each(
        self,
        rows: Sequence[Row],
        conversations: Sequence[list[Message]],
        tokenizer: Tokenizer,
        encoder_decoder: bool,
        prefix_lm: bool,
    ) -> list[list[EncodedExample]]:
        """The examples of each row, whose conversation has been read."""
        special_tokens = self.task.special_tokens == "everywhere"
        encoder = ChatEncoder(tokenizer, encoder_decoder=encoder_decoder, special_tokens=special_tokens)
        turns = [[message.for_template() for message in messages] for messages in conversations]
        try:
            if encoder_decoder:
                encoded = list(map(_by_answer, conversations, encoder.exchanges(turns)))
            elif prefix_lm:
                exchanges = map(_with_closing_tokens, encoder.exchanges(turns), encoder.conversations(turns))
                encoded = list(map(_by_answer, conversations, exchanges))
            else:
                encoded = list(map(_whole, conversations, encoder.conversations(turns)))
        except ConversationError as error:
            raise rows[error.index].error(str(error)) from None
        if [] in encoded:
            cause = "the chat template leaves no token of an answer to learn. Remove the row, or name another template."
            raise rows[encoded.index([])].error(cause)
        return encoded

    def cut(self, example: EncodedExample, room: Room, tokenizer: Tokenizer) -> EncodedExample | None:
        is_one_answer = example.learned is None or all(example.learned)
        return keep_last_turns(example, room) if is_one_answer else keep_first_turns(example, room)


def _whole(messages: list[Message], encoded: Encoded) -> list[EncodedExample]:
    learned = encoded.mask
    for answer, (start, end) in zip(_answers(messages), encoded.answers, strict=True):
        learned[start:end] = answer.is_learned
    example = EncodedExample.of_mask(encoded.ids.tolist(), learned.tolist())
    return [example] if example else []


def _by_answer(messages: list[Message], exchanges: list[Exchange]) -> list[EncodedExample]:
    taught = [
        exchange
        for answer, exchange in zip(_answers(messages), exchanges, strict=True)
        if answer.is_learned and exchange.history and exchange.answer
    ]
    return [
        EncodedExample(history, answer, marks=tuple(questions), continues=number > 0)
        for number, (history, answer, questions) in enumerate(taught)
    ]


def _with_closing_tokens(exchanges: list[Exchange], whole: Encoded) -> list[Exchange]:
    """A decoder ends an answer as its template does, and not with EOS."""
    answers = [whole.ids[start:end].tolist() for start, end in whole.answers]
    return [exchange._replace(answer=answer) for exchange, answer in zip(exchanges, answers, strict=True)]


def _answers(messages: list[Message]) -> list[Message]:
    return [message for message in messages if message.role == "assistant"]
