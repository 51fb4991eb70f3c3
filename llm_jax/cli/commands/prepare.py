"""`llm-jax prepare`."""

import re
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from llm_jax import terminal
from llm_jax.cli.hosts import has_joined
from llm_jax.errors import UserError, unknown

if TYPE_CHECKING:
    from collections.abc import Sequence

    from llm_jax.data.store.content import Content
    from llm_jax.data.store.task_examples import TaskExamples
    from llm_jax.storage import AnyPath
    from llm_jax.tokenizers.tokenizer import Tokenizer

_MULTIPLES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def prepare(
    files: Annotated[
        list[str],
        typer.Argument(help="Text files or tables; folders; quoted globs. Also on gs://, s3:// or hf://datasets/."),
    ],
    out: Annotated[
        str, typer.Option(metavar="FOLDER", help="A new one. The same command finishes or mends an earlier attempt.")
    ],
    tokenizer: Annotated[
        str, typer.Option(help="A model, a tokenizer file, or one to train: bpe:N, unigram:N, chars, bytes.")
    ] = "bpe:8192",
    column: Annotated[str, typer.Option(help="The column of a table that holds the documents.")] = "text",
    task: Annotated[
        str | None,
        typer.Option(
            help="Prepare a task's examples: a shipped one, a task file, or null for input and target columns."
        ),
    ] = None,
    model_kind: Annotated[
        str | None,
        typer.Option(
            metavar="KIND",
            help="With --task: decoder, prefix-lm or encoder-decoder, which is the default if the tokenizer has "
            "sentinels.",
        ),
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --task chat: as a recipe's data.chat_template.")
    ] = None,
    part: Annotated[
        str, typer.Option(metavar="K/N", help="Do part K of N, so that N machines share the files.")
    ] = "1/1",
    max_tokens: Annotated[
        str | None, typer.Option(metavar="N", help="Stop at this many, such as 35B. A larger number adds more later.")
    ] = None,
) -> None:
    """Tokenise a corpus or a task's examples once, for `train` to read as data.train=OUT."""
    from llm_jax import storage
    from llm_jax.data.config import CORPUS_VERSION, READER_VERSION
    from llm_jax.data.readers.corpus import FoundFiles, find_files, is_prepared
    from llm_jax.data.store.documents import Documents
    from llm_jax.data.store.ownership import reader_version_of, require_ours
    from llm_jax.data.store.prepare import prepare as write
    from llm_jax.data.store.token_store import Unfinished, with_date_of
    from llm_jax.tokenizers.tokenizer import load_tokenizer
    from llm_jax.tokenizers.vocabulary import trained_kind

    if task is None and (model_kind is not None or chat_template is not None):
        raise UserError("--model-kind and --chat-template go with --task. A prepared corpus serves every model.")
    if task is not None and (column != "text" or max_tokens is not None):
        raise UserError("--column and --max-tokens are for a corpus. A task names its own columns, and keeps all rows.")
    part_number, parts = _own_part(part)
    most_tokens = None if max_tokens is None else _parse_tokens(max_tokens)
    folder = storage.path(out)
    require_ours(folder)
    newest = CORPUS_VERSION if task is None else READER_VERSION
    version = reader_version_of(folder, newest)
    if version < newest:
        terminal.note(f"{folder} was begun with reader version {version}, and keeps it. A new folder gets the newest.")
    found = find_files(files, version, keep_absent=parts > 1)
    if is_prepared(folder):  # A glob may have caught the output of the last attempt.
        outside = [path for path in found if folder.resolve() not in (path.resolve(), *path.resolve().parents)]
        found = FoundFiles(outside or found, found.in_order_of_names)
    prepared = [path for path in found if path.is_dir()]
    if prepared:
        raise UserError(f"{prepared[0]} is prepared already. Give it to `train` as data.train.")
    chosen = trained_kind(tokenizer) or load_tokenizer(tokenizer)
    content: Content = Documents(column, version)
    if task is not None:
        content = _examples(task, model_kind or _usual_model_kind(chosen), chat_template, found, version)
        if not isinstance(chosen, str):
            chosen = content.fit_tokenizer(with_date_of(folder, chosen))
    write(found, chosen, folder, content, (part_number, parts), most_tokens)
    if has_joined():
        from llm_jax.sharding.ending import wait_for_all

        wait_for_all("prepared")
        if part_number > 1:
            return
    try:
        summary = _sum_up_corpus(folder, files, most_tokens, parts) if task is None else _sum_up_task(folder, files)
    except Unfinished:
        others = "the other hosts' are not in it. Copy the folders together" if has_joined() else "others are not yet"
        summary = f"part {part_number}/{parts} is done, and {others}"
    print(terminal.printable(f"{folder}: {summary}."))


def _examples(
    task: str, model: str, chat_template: str | None, files: "Sequence[AnyPath]", version: int
) -> "TaskExamples":
    from llm_jax.data.readers.kinds import load_kind
    from llm_jax.data.readers.suites import suite_named
    from llm_jax.data.store.task_examples import ModelKind, TaskExamples, depends_on_order_of_names

    if suite_named(task):
        raise UserError(f"{task} is a suite. Prepare each of its tasks by itself, or give `train` the suite's folder.")
    name = None if task.strip().lower() in ("null", "none") else task  # as in a recipe
    kind = load_kind(name, version, also=())
    if chat_template is not None and not kind.uses_chat_template:
        raise UserError(f"--chat-template has no effect on {task}, whose rows are not conversations. Remove it.")
    spelt: Any = re.sub(r"[_\s]", "-", model.strip().lower())
    if spelt not in get_args(ModelKind):
        raise unknown("kind of model", model, get_args(ModelKind))
    return TaskExamples(name, kind, spelt, version, depends_on_order_of_names(files, version), chat_template)


def _usual_model_kind(tokenizer: "Tokenizer | str") -> str:
    has_sentinels = not isinstance(tokenizer, str) and tokenizer.sentinel_ids
    model = "encoder-decoder" if has_sentinels else "decoder"
    terminal.note(f"Preparing with --model-kind {model}.")
    return model


def _sum_up_corpus(folder: "AnyPath", files: list[str], most_tokens: int | None, parts: int) -> str:
    from llm_jax.data.store.token_store import TokenStore

    tokens = TokenStore([folder])
    if not tokens.size:
        raise UserError(f"There is no text in {', '.join(files)}. Give files that are not empty.")
    if most_tokens and tokens.size < most_tokens:
        terminal.warn(f"{'The' if parts == 1 else 'Some parts of the'} corpus ended short of --max-tokens.")
    return f"{tokens.size:,} tokens in {tokens.documents:,} documents, {tokens.unknown / tokens.size:.2%} unknown"


def _sum_up_task(folder: "AnyPath", files: list[str]) -> str:
    from llm_jax.data.store.example_store import ExampleStore

    store = ExampleStore.open([folder])
    if not store.count:
        raise UserError(f"There are no examples in {', '.join(files)}.")
    store.digest(keep_in_folder=True)  # Or every host would read all the shards for it.
    for warning in store.warnings():
        terminal.warn(warning)
    return f"{store.ids:,} tokens in {store.count:,} examples, {store.unknown / store.ids:.2%} unknown"


def _own_part(text: str) -> tuple[int, int]:
    part = _parse_part(text)
    if not has_joined():
        return part
    if part != (1, 1):
        raise UserError("--coordinator gives each process its part. Remove --part.")
    import jax

    return jax.process_index() + 1, jax.process_count()


def _parse_tokens(text: str) -> int:
    without_grouping = re.sub(r"[_\s]|,(?=\d{3}\b)", "", text.upper())
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,18})?(?:E\+?\d\d?)?)([KMBT]?)", without_grouping)
    if match:
        count = Decimal(match[1]) * _MULTIPLES[match[2]]
        if 1 <= count < 2**62 and count == int(count):
            return int(count)
    raise UserError(f"--max-tokens should be a whole number from 1 on, such as 500000, 35e9 or 35B, not {text!r}.")


def _parse_part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if match:
        part, parts = int(match[1]), int(match[2])
        if 1 <= part <= parts:
            return part, parts
    raise UserError(f"--part should be K/N with K from 1 to N, such as 2/4, not {text!r}.")
