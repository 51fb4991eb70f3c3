"""Finds a task by its name, reads its examples from files, and turns them into ids."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from llm_jax import storage, terminal
from llm_jax.data.config import READER_VERSION
from llm_jax.data.readers.aligned import read_aligned_rows
from llm_jax.data.readers.example import Example
from llm_jax.data.readers.row import Row, fold
from llm_jax.data.readers.tables import is_named_as_table, is_table, no_rows, read_rows
from llm_jax.data.readers.task import PARTS, Task
from llm_jax.data.readers.task_text import fields
from llm_jax.data.readers.unlabelled import render_with_or_without_labels
from llm_jax.errors import UserError, unknown
from llm_jax.settings.yaml_files import lines_of_keys, read_yaml, shipped_configs
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.special_tokens import has_an_alias

if TYPE_CHECKING:
    from llm_jax.tokenizers.tokenizer import Tokenizer

_PairIds = tuple[list[int], list[int]]
_Encode = Callable[[list[str]], list[list[int]]]


def shipped_tasks() -> list[str]:
    return sorted(path.stem for path in (shipped_configs() / "tasks").glob("*.yaml"))


def find_task_file(name_or_path: str, also: Iterable[str] = ()) -> AnyPath:
    """`also` are other names that the caller accepts, for the message about an unknown one."""
    if fold(name_or_path) in shipped_tasks():
        return shipped_configs() / "tasks" / f"{fold(name_or_path)}.yaml"
    path = storage.path(name_or_path)
    if path.is_file():
        return path
    if path.suffix or "/" in name_or_path:
        raise UserError(f"There is no task file {path}. Check the path.")
    raise unknown("task", name_or_path, [*shipped_tasks(), *also])


def load_task(name_or_path: str | None, also: Iterable[str] = (), version: int = READER_VERSION) -> Task:
    """A shipped task or a task file. None reads the columns `input` and `target` as they are."""
    if name_or_path is None:
        return Task(strip=version == 1)
    path = find_task_file(name_or_path, also)
    defaults = {"special_tokens": "nowhere"} if version < 3 else {}
    if version == 1:
        return Task.parse(defaults | read_yaml(path) | {"strip": True}, str(path))
    task = Task.parse(defaults | read_yaml(path, as_typed=(*PARTS, "labels", "header")), str(path))
    _check_labels_differ(task, path)
    return task


def _check_labels_differ(task: Task, path: AnyPath) -> None:
    seen: dict[str, str] = {}
    for label in task.labels:
        earlier = seen.setdefault(fold(label), label)
        if earlier != label:
            line = lines_of_keys(path, "labels").get(label)
            place = f" in line {line}" if line else ""
            raise UserError(
                f"{path}: the labels {earlier!r:.60} and {label!r:.60}{place} differ only in letter case or spaces. "
                "Keep one."
            )


def read_examples(
    task: Task,
    paths: Sequence[AnyPath],
    limit: int | None = None,
    version: int = READER_VERSION,
    *,
    needs_labels: bool = True,
) -> list[Example]:
    """From tables, or from two text files whose lines are aligned: the inputs, then the targets."""
    rows = (inner for row in read_task_files(task, paths, version) for inner in task.rules.rows(row))
    rendered = map(task.render, rows) if needs_labels else render_with_or_without_labels(task, rows)
    examples = first_examples(rendered, limit)
    if not examples:
        raise no_rows(paths)
    expects_targets = examples[0].labelled and not task.rules.allows_empty_targets
    empty = [row for row in examples if not row.input.strip() or (expects_targets and not row.target.strip())]
    if empty:
        terminal.warn(
            f"{empty[0].place}: the input or the target is empty. Such rows are kept, and there are {len(empty):,}."
        )
    return examples


def first_examples(examples: Iterable[Example], limit: int | None) -> list[Example]:
    """`limit` of them, and the rest of the last one's group."""
    remaining = iter(examples)
    first = list(itertools.islice(remaining, limit))
    group = first[-1].group if first else ""
    if group:
        first.extend(itertools.takewhile(lambda example: example.group == group, remaining))
    return first


def read_task_files(task: Task, paths: Sequence[AnyPath], version: int) -> Iterator[Row]:
    if not all(is_table(path, version) for path in paths):
        return read_aligned_rows(paths, _aligned_columns(task, paths), version)
    tables = (read_rows(path, task.columns, version, strip_unquoted=True, if_headless=task.header) for path in paths)
    return itertools.chain.from_iterable(tables)


def _aligned_columns(task: Task, paths: Sequence[AnyPath]) -> list[str]:
    names = [*dict.fromkeys(fields(task.input[0])), *dict.fromkeys(fields(task.target[0]))]
    if len(paths) != 2 or any(map(is_named_as_table, paths)) or len(set(names)) != 2:
        text_file = next(path for path in paths if not is_named_as_table(path))
        raise UserError(
            f"{text_file} is not a table: the name should end in .tsv, .csv, "
            ".jsonl, .json or .parquet. Text files come as one pair with aligned lines, such as a.en and a.de, "
            "for a task with one input field and one target field."
        )
    return names


def for_decoder(example: Example) -> tuple[str, str]:
    """The prompt and the continuation of a decoder-only model: a space parts them, unless whitespace does already."""
    target_brings_its_own = example.target[:1].isspace() and not example.stripped
    separator = "" if example.input[-1:].isspace() or target_brings_its_own else " "
    return example.input, separator + example.target


def encode_pairs(
    tokenizer: "Tokenizer", pairs: Sequence[tuple[str, str]], *, encoder_decoder: bool
) -> list[tuple[list[int], list[int]]]:
    """The ids that a model is given and those that it must predict, for training, scoring and evaluation alike.

    An encoder-decoder gets an EOS after each side. For a decoder-only model the text is encoded whole and split where
    the context's own tokens end, as in lm-eval, so the context's last spaces belong to the continuation, and so does a
    token that spans the join. There is no EOS, except in place of an empty context. Special tokens are those that
    `SpelledTokens` has marked.
    """
    is_marked = [has_an_alias(given) or has_an_alias(target) for given, target in pairs]
    plain = [pair for pair, marked in zip(pairs, is_marked, strict=True) if not marked]
    encode = _encode_apart if encoder_decoder else _encode_together
    encoded = iter(encode(tokenizer, plain, tokenizer.encode_prompts if encoder_decoder else tokenizer.encode))
    if not any(is_marked):
        return list(encoded)
    with_marks = iter(encode(tokenizer, list(itertools.compress(pairs, is_marked)), tokenizer.encode_marked))
    return [next(with_marks if marked else encoded) for marked in is_marked]


def _encode_apart(tokenizer: "Tokenizer", pairs: Sequence[tuple[str, str]], encode: _Encode) -> list[_PairIds]:
    inputs = encode([text for text, _ in pairs])
    targets = encode([text for _, text in pairs])
    return [
        (with_eos(input_ids, tokenizer), with_eos(target_ids, tokenizer))
        for input_ids, target_ids in zip(inputs, targets, strict=True)
    ]


def _encode_together(tokenizer: "Tokenizer", pairs: Sequence[tuple[str, str]], encode: _Encode) -> list[_PairIds]:
    contexts = encode([context.rstrip() for context, _ in pairs])
    wholes = encode([context + continuation for context, continuation in pairs])
    bos = list(tokenizer.prefix_ids)
    encoded = []
    for context, whole in zip(contexts, wholes, strict=True):
        split = shared_length(context, whole)
        context_ids = whole[:split]
        if context_ids[: len(bos)] != bos:  # A template may have spelled it.
            context_ids = bos + context_ids
        encoded.append((context_ids or [tokenizer.eos_id], whole[split:]))
    return encoded


def with_eos(ids: list[int], tokenizer: "Tokenizer") -> list[int]:
    """A template may have spelled it."""
    return ids if ids[-1:] == [tokenizer.eos_id] else [*ids, tokenizer.eos_id]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many ids two sequences begin with in common."""
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next(place for place in range(shorter) if first[place] != second[place])
