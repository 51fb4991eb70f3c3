"""Opens plain text: its tokenizer, its stored tokens, and the parts of it for training and for holding out."""

import bisect
import functools
from collections.abc import Callable, Sequence

from llm_jax.data.batches.run_data import RunData
from llm_jax.data.batches.sources import DEFAULT_HOLDOUT, Batch, OpenedSources, RowSource, name_of
from llm_jax.data.batches.windows import Passages, Window, WindowRows
from llm_jax.data.config import CORPUS_VERSION, DataConfig
from llm_jax.data.store.cache import cached_tokenizer, cached_tokens
from llm_jax.data.store.documents import Documents
from llm_jax.data.store.token_store import TokenStore, read_plan, stored_tokenizer
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.tokenizer import Tokenizer

MAX_HELD_OUT_TOKENS = 1 << 22  # by default
_SHORTEST_LENGTH = 3  # that is offered for a small corpus


def corpus_tokenizer(kind: str, data: RunData) -> Tokenizer:
    """That of prepared data, or else one of this kind, trained on the corpus."""
    by_place: dict[AnyPath, AnyPath] = {}  # Sources may share files.
    for files in data.train_files:
        for file in files:
            by_place.setdefault(file.resolve(), file)
    paths = list(by_place.values())
    prepared = [path for path in paths if path.is_dir()]
    if not prepared:
        return cached_tokenizer(kind, paths, _documents(data))
    if read_plan(prepared[0])["trained"] != kind and data.tokenizer:
        raise _other_tokenizer(prepared[0])
    return stored_tokenizer(prepared[0])


def _documents(data: RunData) -> Documents:
    return Documents(data.column, min(data.reader_version, CORPUS_VERSION))


def _other_tokenizer(folder: AnyPath) -> UserError:
    return UserError(
        f"{folder} was prepared with another tokenizer than this run's. "
        "Set data.tokenizer=null to use the folder's own, or prepare the corpus again with the run's."
    )


def open_corpora(
    data: RunData,
    tokenizer: Tokenizer,
    *,
    window_at: Callable[[int], Window],
    make_rows: Callable[[Passages], Batch],
    length: int,
    batch_size: int,
) -> OpenedSources:
    """`window_at` gives the window for any length, so that a corpus that is too small can say which would fit."""
    stores = [_open_store(paths, tokenizer, data) for paths in data.train_files + data.eval_files]

    def split_at(length: int) -> OpenedSources:
        return _split(data, stores, tokenizer, window_at(length), make_rows)

    opened = split_at(length)
    if not _fills(opened, batch_size):
        sizes = [
            f"{name_of(source)} has {store.size:,} tokens" for source, store in zip(data.sources, stores, strict=True)
        ]
        remedies = ["Give more text", *_settings_that_fit(data, split_at, length, batch_size)]
        raise UserError(
            f"The corpus is too small for one batch of {batch_size} rows of length {length} and a held-out row: "
            f"{', '.join(sizes)}. {', or set '.join(remedies)}."
        )
    return opened


def _open_store(paths: Sequence[AnyPath], tokenizer: Tokenizer, data: RunData) -> TokenStore:
    """Raw files are tokenised if the cache lacks them."""
    folders = [path for path in paths if path.is_dir()]
    files = [path for path in paths if not path.is_dir()]
    for folder in folders:
        read_plan(folder)  # Reports a damaged tokenizer as damaged, and not as another one.
        if stored_tokenizer(folder).fingerprint != tokenizer.fingerprint:
            raise _other_tokenizer(folder)
    if files:
        folders.append(cached_tokens(files, tokenizer, _documents(data)))
    return TokenStore(folders)


def _split(
    data: DataConfig,
    stores: list[TokenStore],
    tokenizer: Tokenizer,
    window: Window,
    make_rows: Callable[[Passages], Batch],
) -> OpenedSources:
    """`stores` are those of `data.sources`. With no `data.eval`, the tail of each is held out."""
    rows = functools.partial(WindowRows, tokenizer=tokenizer, window=window, make_rows=make_rows)
    train_stores, eval_stores = stores[: len(data.train)], stores[len(data.train) :]
    train: list[RowSource] = []
    held_out: list[RowSource] = [rows(store, 0, store.size, held_out=True) for store in eval_stores]
    for store in train_stores:
        end = store.size
        if not data.eval:
            end = _start_of_tail(store.size, data.holdout, window)
            held_out.append(rows(store, end, store.size, held_out=True))
        train.append(rows(store, 0, end, held_out=False))
    return OpenedSources(
        train,
        held_out,
        content=[store.digests for store in stores],
        tokens=sum(store.size for store in stores),
        unknown=sum(store.unknown for store in stores),
    )


def _start_of_tail(size: int, holdout: float | None, window: Window) -> int:
    if holdout:
        return int(size * (1 - holdout))
    tail = min(int(size * DEFAULT_HOLDOUT), MAX_HELD_OUT_TOKENS)
    tail = max(tail, window.width)
    return max(size - tail, 0)


def _training_rows(opened: OpenedSources) -> int:
    return sum(rows.count for rows in opened.train)


def _fills(opened: OpenedSources, batch_size: int) -> bool:
    each_has_a_row = all(rows.count for rows in opened.train + opened.held_out)
    return each_has_a_row and _training_rows(opened) >= batch_size


def _settings_that_fit(
    data: DataConfig, split_at: Callable[[int], OpenedSources], length: int, batch_size: int
) -> list[str]:
    opened = split_at(length)
    settings = []
    if _fills(opened, 1):
        settings.append(f"batch_size={_training_rows(opened)}")
    lengths = range(_SHORTEST_LENGTH, length)
    fitting = bisect.bisect_left(lengths, True, key=lambda shorter: not _fills(split_at(shorter), batch_size))
    if fitting:
        settings.append(f"length={lengths[fitting - 1]}")
    if data.holdout and not all(rows.count for rows in opened.held_out):
        settings.append("a larger data.holdout")
    return settings
