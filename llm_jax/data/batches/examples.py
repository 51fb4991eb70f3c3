"""Opens tasks: their (input, target) examples, and the parts of them for training and for holding out."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from llm_jax import terminal
from llm_jax.data.batches.order import fold_in
from llm_jax.data.batches.packing import Examples, PackedRows
from llm_jax.data.batches.run_data import RunData
from llm_jax.data.batches.sources import DEFAULT_HOLDOUT, OpenedSources, name_of
from llm_jax.data.batches.suite_sources import held_out_task
from llm_jax.data.config import DEFAULT_CORPUS, DataConfig, Source
from llm_jax.data.readers.corpus import some_of
from llm_jax.data.readers.kinds import load_kind
from llm_jax.data.readers.row import Row
from llm_jax.data.readers.task_kind import Room, TaskKind
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.tokenizer import Tokenizer
from llm_jax.tokenizers.vocabulary import train_tokenizer

MAX_HELD_OUT_EXAMPLES = 2000  # by default


def task_tokenizer(kind: str, data: RunData) -> Tokenizer:
    """One of this kind, trained on the examples."""
    _refuse_default_corpus(data)
    sources = zip(data.train, data.train_files, strict=True)
    tasks = [_texts(paths, load_kind(source.task or data.task, data.reader_version)) for source, paths in sources]
    tasks.sort(key=len)
    return train_tokenizer(kind, tasks)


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
    held_out_key = fold_in(0, 0)  # No seed moves the held-out rows.

    def open_pairs(paths: Sequence[AnyPath], task: str | None) -> Examples:
        kind = load_kind(task, data.reader_version)
        examples, remarks = kind.encode(_read_rows(paths, kind), tokenizer, bool(target_length), prefix_lm)
        for text, count in Counter(remark.text for remark in remarks).items():
            place = next(remark.place for remark in remarks if remark.text == text)
            terminal.warn(f"{place}: {text}, and there are {count:,}.")
        if not examples:
            raise UserError(f"No row of {some_of(paths)} is labelled true, and {task} learns only from those.")
        pairs = Examples(examples, kind, tokenizer, Room(length, target_length))
        opened.left_out += pairs.left_out
        opened.content.append(pairs.digest)
        opened.tokens += pairs.tokens
        opened.unknown += pairs.unknown
        opened.examples += len(examples)
        opened.cut += pairs.cut
        return pairs

    trained = [
        open_pairs(paths, source.task or data.task) for source, paths in zip(data.train, data.train_files, strict=True)
    ]
    for source, pairs in zip(data.train, trained, strict=True):
        size = len(pairs.fitted)
        end = size
        if validation_files := data.validation_files(source):
            validation = open_pairs(validation_files, source.task)
            opened.held_out.append(PackedRows(validation, 0, len(validation.fitted), packed, held_out_key, prefix_lm))
        elif not data.eval:
            end = _start_of_tail(source, size, data.holdout)
            while end > 1 and pairs.fitted[end].continues:
                end -= 1
            opened.held_out.append(PackedRows(pairs, end, size, packed, held_out_key, prefix_lm))
        opened.train.append(PackedRows(pairs, 0, end, packed, key, prefix_lm))
    for source, paths in zip(data.eval or (), data.eval_files, strict=True):
        pairs = open_pairs(paths, source.task or held_out_task(data))
        opened.held_out.append(PackedRows(pairs, 0, len(pairs.fitted), packed, held_out_key, prefix_lm))
    return opened


def _refuse_default_corpus(data: DataConfig) -> None:
    if any(DEFAULT_CORPUS in source.path for source in data.sources):
        raise UserError("This objective learns from examples. Set data.train to a table of them.")


def _read_rows(paths: Sequence[AnyPath], kind: TaskKind) -> list[Row]:
    prepared = [path for path in paths if path.is_dir()]
    if prepared:
        raise UserError(f"{prepared[0]} is prepared text, which has no inputs and targets. Give the tables instead.")
    rows = list(kind.read_rows(paths))
    if not rows:
        raise UserError(f"There are no rows in {', '.join(map(str, paths))}.")
    return rows


def _texts(paths: Sequence[AnyPath], kind: TaskKind) -> list[str]:
    return [text for row in _read_rows(paths, kind) for text in kind.texts(row)]


def _start_of_tail(source: Source, size: int, holdout: float | None) -> int:
    if size < 2:
        raise UserError(f"{name_of(source)} has one example, so none can be held out. Add more, or set data.eval.")
    wanted = size * holdout if holdout else min(size * DEFAULT_HOLDOUT, MAX_HELD_OUT_EXAMPLES)
    tail = min(max(round(wanted), 1), size - 1)
    return size - tail
