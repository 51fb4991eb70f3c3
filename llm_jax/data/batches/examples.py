"""Opens tasks: their tokenizer, their encoded examples, and the rows of them for training and for holding out."""

from collections.abc import Sequence

import numpy as np

from llm_jax import terminal
from llm_jax.data.batches.packed_rows import PackedRows
from llm_jax.data.batches.packing import Examples, Packing
from llm_jax.data.batches.row_index import open_row_index
from llm_jax.data.batches.run_data import RunData
from llm_jax.data.batches.sources import OpenedSources, name_of
from llm_jax.data.batches.suite_sources import held_out_task
from llm_jax.data.config import DEFAULT_CORPUS, DataConfig
from llm_jax.data.readers.corpus import digest, some_of
from llm_jax.data.readers.kinds import load_kind
from llm_jax.data.readers.tables import no_rows
from llm_jax.data.readers.task_kind import Room
from llm_jax.data.store.task_cache import open_examples, other_tokenizer, read_task_plan, tokenizer_of_tasks
from llm_jax.data.store.task_examples import ModelKind, TaskExamples, Texts, depends_on_order_of_names
from llm_jax.data.store.token_store import stored_tokenizer
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.tokenizer import Tokenizer


def task_tokenizer(kind: str, data: RunData) -> Tokenizer:
    """That of prepared data, or else one of this kind, trained on the examples."""
    _refuse_default_corpus(data)
    prepared = [path for paths in data.train_files for path in paths if path.is_dir()]
    if prepared:
        if read_task_plan(prepared[0])["trained"] != kind and data.tokenizer:
            raise other_tokenizer(prepared[0])
        return stored_tokenizer(prepared[0])
    sources = zip(data.train, data.train_files, strict=True)
    tasks = [Texts(load_kind(source.task or data.task, data.reader_version), paths) for source, paths in sources]
    return tokenizer_of_tasks(kind, tasks, data.reader_version)


def open_tasks(
    data: RunData,
    tokenizer: Tokenizer,
    *,
    length: int,
    target_length: int | None,
    packed: bool,
    key: np.ndarray,
    prefix_lm: bool = False,
) -> OpenedSources:
    """`target_length` is None for a decoder-only model. `key` decides which training examples share a row."""
    _refuse_default_corpus(data)
    opened = OpenedSources()
    room = Room(length, target_length)
    model: ModelKind = "encoder-decoder" if target_length else "prefix-lm" if prefix_lm else "decoder"
    version = data.reader_version
    all_held_out = Packing(packed, key=0, held_out="all")

    def add(name: str, paths: Sequence[AnyPath], task: str | None, packing: Packing) -> object:
        """Adds the rows of these files. Returns what the fingerprint has of them."""
        kind = load_kind(task, version)
        content = TaskExamples(task, kind, model, version, depends_on_order_of_names(paths, version))
        store = open_examples(paths, tokenizer, content)
        for warning in store.warnings():
            terminal.warn(warning)
        if not store.rows:
            raise no_rows(paths)
        if not store.count:
            raise UserError(f"No row of {some_of(paths)} is labelled true, and {task} learns only from those.")
        examples = Examples(name, store, kind, tokenizer, room)
        index = open_row_index(examples, packing, content)
        if packing.held_out != "all":
            opened.train.append(PackedRows(examples, index, "train", prefix_lm))
        if packing.held_out != "none":
            opened.held_out.append(PackedRows(examples, index, "held_out", prefix_lm))
        opened.tokens += store.ids
        opened.unknown += store.unknown
        opened.examples += store.count
        opened.cut += index.counts["cut"]
        opened.left_out += index.counts["left_out"]
        template = kind.template(tokenizer)
        return store.digest() if template is None else [store.digest(), digest(template)]

    for source, paths in zip(data.train, data.train_files, strict=True):
        validation_files = data.validation_files(source)
        packing = Packing(packed, key.item(), "none" if validation_files or data.eval else "tail", data.holdout)
        opened.content.append(add(name_of(source), paths, source.task or data.task, packing))
        if validation_files:
            add(some_of(validation_files), validation_files, source.task, all_held_out)
    for source, paths in zip(data.eval or (), data.eval_files, strict=True):
        opened.content.append(add(name_of(source), paths, source.task or held_out_task(data), all_held_out))
    return opened


def _refuse_default_corpus(data: DataConfig) -> None:
    if any(DEFAULT_CORPUS in source.path for source in data.sources):
        raise UserError("This objective learns from examples. Set data.train to a table of them.")
