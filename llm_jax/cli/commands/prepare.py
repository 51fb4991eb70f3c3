"""`llm-jax prepare`."""

import re
from decimal import Decimal
from typing import Annotated

import typer

from llm_jax import terminal
from llm_jax.cli.hosts import has_joined
from llm_jax.errors import UserError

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
    part: Annotated[
        str, typer.Option(metavar="K/N", help="Do part K of N, so that N machines share the files.")
    ] = "1/1",
    max_tokens: Annotated[
        str | None, typer.Option(metavar="N", help="Stop at this many, such as 35B. A larger number adds more later.")
    ] = None,
) -> None:
    """Tokenise a corpus once, for `train` to read as data.train=OUT."""
    from llm_jax import storage
    from llm_jax.data.config import CORPUS_VERSION
    from llm_jax.data.readers.corpus import find_files, is_prepared
    from llm_jax.data.store.ownership import reader_version_of, require_ours
    from llm_jax.data.store.prepare import prepare as write
    from llm_jax.data.store.token_store import TokenStore, Unfinished
    from llm_jax.tokenizers.tokenizer import load_tokenizer
    from llm_jax.tokenizers.vocabulary import trained_kind

    part_number, parts = _own_part(part)
    most_tokens = None if max_tokens is None else _parse_tokens(max_tokens)
    folder = storage.path(out)
    require_ours(folder)
    version = reader_version_of(folder)
    if version < CORPUS_VERSION:
        terminal.note(f"{folder} was begun with reader version {version}, and keeps it. A new folder gets the newest.")
    found: list[storage.AnyPath] = find_files(files, version, keep_absent=parts > 1)
    if is_prepared(folder):  # A glob may have caught the output of the last attempt.
        outside = [path for path in found if folder.resolve() not in (path.resolve(), *path.resolve().parents)]
        found = outside or found
    prepared = [path for path in found if path.is_dir()]
    if prepared:
        raise UserError(f"{prepared[0]} is prepared already. Give it to `train` as data.train.")
    chosen = trained_kind(tokenizer) or load_tokenizer(tokenizer)
    write(found, chosen, folder, column, (part_number, parts), version, most_tokens)
    if has_joined():
        from llm_jax.sharding.ending import wait_for_all

        wait_for_all("prepared")
        if part_number > 1:
            return
    try:
        tokens = TokenStore([folder])
    except Unfinished:
        others = "the other hosts' are not in it. Copy the folders together" if has_joined() else "others are not yet"
        print(terminal.printable(f"{folder}: part {part_number}/{parts} is done, and {others}."))
        return
    if not tokens.size:
        raise UserError(f"There is no text in {', '.join(files)}. Give files that are not empty.")
    if most_tokens and tokens.size < most_tokens:
        terminal.warn(f"{'The' if parts == 1 else 'Some parts of the'} corpus ended short of --max-tokens.")
    counts = f"{tokens.size:,} tokens in {tokens.documents:,} documents, {tokens.unknown / tokens.size:.2%} unknown"
    print(terminal.printable(f"{folder}: {counts}."))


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
