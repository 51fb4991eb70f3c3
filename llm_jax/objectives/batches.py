"""Joins the data, an objective and a tokenizer into a run's batches."""

from llm_jax import terminal
from llm_jax.data.batches.pipeline import TrainingData
from llm_jax.data.batches.run_data import RunData
from llm_jax.data.batches.suite_sources import held_out_task
from llm_jax.data.config import DEFAULT_TOKENIZER, READER_VERSION, DataConfig
from llm_jax.data.readers.kinds import load_kind
from llm_jax.data.store.token_store import with_date_of
from llm_jax.errors import UserError
from llm_jax.objectives.base import Objective, RowSpec
from llm_jax.objectives.mixture import Mixture
from llm_jax.objectives.text_to_text import TextToText
from llm_jax.tokenizers.tokenizer import Tokenizer, load_tokenizer
from llm_jax.tokenizers.vocabulary import trained_kind

_TOLERATED_UNKNOWN = 0.05  # as a share of the tokens


def open_batches(
    data: DataConfig,
    objective: Objective,
    *,
    length: int,
    batch_size: int,
    seed: int,
    encoder_decoder: bool,
    prefix_lm: bool = False,
    tokenizer: Tokenizer | None = None,
    reader_version: int = READER_VERSION,
    run_dir: str | None = None,
    keeps_chat_template: bool = False,
) -> TrainingData:
    """Prepares raw files if the cache lacks them. A `tokenizer` that comes with weights is kept as it is.

    `objective` is that of the sources that name none. With `keeps_chat_template`, `tokenizer` already has the one
    that `data` names, whose file may be gone.
    """
    data = RunData.of(data, reader_version, run_dir)
    spec = RowSpec(length, encoder_decoder, prefix_lm)
    mixture = Mixture(data, objective)
    mixture.batch_shapes(spec, batch_size)  # Refuses a wrong model or length before any data is read.
    if tokenizer is None:
        tokenizer = _choose_tokenizer(data, mixture, spec)
    mixture.check_tokenizer(tokenizer, spec)
    chat_template = ""
    if data.chat_template or _has_conversations(data, mixture):
        usual = "the tokenizer's own" if tokenizer.chat_template else "plain, since the tokenizer has none"
        chat_template = data.chat_template or usual
        tokenizer = _with_chat_template(tokenizer, None if keeps_chat_template else data.chat_template, data, spec)
    opened = mixture.open_sources(data, tokenizer, spec, batch_size=batch_size, seed=seed)
    opened.chat_template = chat_template
    if opened.unknown > _TOLERATED_UNKNOWN * opened.tokens:
        share = opened.unknown / opened.tokens
        terminal.warn(f"{share:.0%} of the tokens are unknown. Use a tokenizer made for this text.")
    return TrainingData(data, opened, tokenizer, batch_size, seed)


def _choose_tokenizer(data: RunData, mixture: Mixture, spec: RowSpec) -> Tokenizer:
    name = data.tokenizer or DEFAULT_TOKENIZER
    kind = trained_kind(name)
    tokenizer = mixture.make_tokenizer(kind, data) if kind else load_tokenizer(name)
    sentinels = mixture.sentinels(spec)
    if spec.encoder_decoder:
        return tokenizer.for_encoder_decoder(sentinels)
    return tokenizer.with_sentinels(sentinels) if sentinels else tokenizer


def _has_conversations(data: RunData, mixture: Mixture) -> bool:
    tasks = [source.task or data.task for source in data.train]
    tasks += [source.task or held_out_task(data) for source in data.eval or ()]
    objectives = mixture.train + mixture.held_out
    used = (task for task, objective in zip(tasks, objectives, strict=True) if isinstance(objective, TextToText))
    return any(load_kind(task, data.reader_version).uses_chat_template for task in dict.fromkeys(used))


def _with_chat_template(tokenizer: Tokenizer, name: str | None, data: RunData, spec: RowSpec) -> Tokenizer:
    from llm_jax.tokenizers.chat.templates import with_chat_template

    for folder in (path for paths in data.train_files + data.eval_files for path in paths if path.is_dir()):
        tokenizer = with_date_of(folder, tokenizer)
    return with_chat_template(tokenizer, name, encoder_decoder=spec.encoder_decoder)


def check_tokenizer(data: DataConfig, tokenizer: Tokenizer) -> None:
    """Refuses a `data.tokenizer` other than the one that `init_from` brings."""
    name = data.tokenizer
    if name and (trained_kind(name) or load_tokenizer(name).fingerprint != tokenizer.fingerprint):
        raise UserError(f"init_from brings its own tokenizer, and data.tokenizer is {name}. Set data.tokenizer=null.")
