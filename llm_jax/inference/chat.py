"""Conversations as prompts. None of it needs the weights."""

from collections.abc import Sequence

from llm_jax import terminal
from llm_jax.errors import UserError
from llm_jax.inference.prompts import new_tokens, refuse_a_huge_text
from llm_jax.models.config import ModelConfig
from llm_jax.tokenizers.chat.encoder import ChatEncoder
from llm_jax.tokenizers.chat.messages import Conversation, ConversationError, checked
from llm_jax.tokenizers.chat.templates import with_chat_template
from llm_jax.tokenizers.tokenizer import Tokenizer


def chat_encoder(
    config: ModelConfig, tokenizer: Tokenizer, template: str | None, special_tokens: bool = False
) -> ChatEncoder:
    has_none = template is None and not tokenizer.usage.templates
    tokenizer = with_chat_template(tokenizer, template, encoder_decoder=config.encoder_decoder)
    if has_none:
        terminal.warn("This model has no chat template, so plain is used. It may not have learned to answer in turn.")
    of_today = tokenizer.with_usage(date=None)  # Only training needs a date that stays.
    return ChatEncoder(of_today, encoder_decoder=config.encoder_decoder, special_tokens=special_tokens)


def encode_chats(
    config: ModelConfig,
    encoder: ChatEncoder,
    conversations: Sequence[Conversation],
    max_new_tokens: int | None,
    places: Sequence[str] = (),
) -> list[list[int]]:
    """Also refuses one that leaves no room for the answer. `places` name the conversations in a refusal."""
    try:
        return _encode_chats(config, encoder, conversations, max_new_tokens)
    except ConversationError as error:
        raise UserError(f"{places[error.index]}: {error}" if places else str(error)) from None


def _encode_chats(
    config: ModelConfig, encoder: ChatEncoder, conversations: Sequence[Conversation], max_new_tokens: int | None
) -> list[list[int]]:
    for index, conversation in enumerate(conversations):
        contents = "".join(message.get("content", "") for message in checked(conversation, index))
        try:
            refuse_a_huge_text(config, encoder.tokenizer, contents, "The conversation")
        except UserError as error:
            raise ConversationError(str(error), index) from None
    prompts = encoder.prompts(conversations)
    for index, prompt in enumerate(prompts):
        try:
            new_tokens(config, prompt, max_new_tokens)
        except UserError as error:
            raise ConversationError(str(error), index) from None
    return prompts
