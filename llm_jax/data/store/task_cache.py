"""What a run learns from a task's files by reading every row, kept so that its next start reads none."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from llm_jax.data.config import stored_reader_version
from llm_jax.data.readers import layout_warnings
from llm_jax.data.readers.corpus import PLAN, digest
from llm_jax.data.readers.kinds import load_kind
from llm_jax.data.store.cache import cached_tokens, entry, remembered, require_unchanged, run_apart
from llm_jax.data.store.example_store import ExamplesInMemory, ExampleStore
from llm_jax.data.store.ownership import locked, writing_to
from llm_jax.data.store.pages import Damaged, write_record
from llm_jax.data.store.task_examples import TaskExamples, Texts, depends_on_order_of_names, train_on_texts
from llm_jax.data.store.token_store import read_plan, settings_for_task, stored_tokenizer, tokenizer_checksum
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.tokenizer import Tokenizer, load_tokenizer

WORTH_STORING = 1 << 18  # bytes of input. Less is read again sooner than its tokenizer is saved.


def _is_small(files: Sequence[AnyPath]) -> bool:
    return sum(file.stat().st_size for file in files) < WORTH_STORING


def open_examples(paths: Sequence[AnyPath], tokenizer: Tokenizer, content: TaskExamples) -> ExampleStore:
    """Folders are prepared data. Raw files follow them, and are encoded if the cache lacks them."""
    folders = [path for path in paths if path.is_dir()]
    files = [path for path in paths if not path.is_dir()] if folders else paths
    if not folders and _is_small(files):
        return ExampleStore(ExamplesInMemory(files, tokenizer, content))
    for folder in folders:
        _require_prepared_as(folder, tokenizer, content)
    if files:
        folders.append(cached_tokens(files, tokenizer, content))
    return ExampleStore.open(folders)


def read_task_plan(folder: AnyPath) -> dict[str, Any]:
    plan = read_plan(folder)
    if "task" not in plan:
        raise UserError(f"{folder} is prepared text, which has no inputs and targets. Give the tables instead.")
    return plan


def _require_prepared_as(folder: AnyPath, tokenizer: Tokenizer, wanted: TaskExamples) -> None:
    plan = read_task_plan(folder)
    version = stored_reader_version(plan, str(folder))  # The folder keeps its own.
    content = TaskExamples(wanted.name, load_kind(wanted.name, version), wanted.model, version)
    if plan["task"] != content.plan_keys()["task"]:
        if plan["task_name"] == wanted.name:
            raise UserError(f"The task {wanted.name} has changed since {folder} was prepared. Prepare the files again.")
        raise UserError(
            f"{folder} was prepared for another task than this run's. Set {settings_for_task(plan)}, "
            "or prepare the files again."
        )
    if plan["model"] != content.model:
        raise UserError(
            f"{folder} was prepared for another kind of model: {plan['model']}. "
            f"Prepare the files again with --model-kind {content.model}."
        )
    # A run's tokenizer also has the stop ids of its model's generation settings, which `prepare` does not read.
    stored = stored_tokenizer(folder).with_usage(stop_ids=tokenizer.usage.stop_ids)
    if content.tokenizer_key(stored) != content.tokenizer_key(tokenizer):
        raise other_tokenizer(folder)


def other_tokenizer(folder: AnyPath) -> UserError:
    return UserError(
        f"{folder} was prepared with another tokenizer or chat template than this run's. Prepare the files again with "
        "the run's or, if it has no init_from, set data.tokenizer=null to use the folder's own."
    )


def count_examples(texts: Texts, version: int) -> int:
    """Without a tokenizer."""

    def count() -> int:
        with layout_warnings.kept():  # They come with the examples.
            return sum(1 for _ in texts)

    if _is_small(texts.files):
        return count()
    path_now = functools.partial(entry, "counts", texts.files, _key([texts], version), "", version)
    path = path_now()

    def count_unchanged() -> int:
        found = count()
        require_unchanged(texts.files, path, path_now())
        return found

    return int(remembered(path / "count.json", count_unchanged))


def tokenizer_of_tasks(name: str, tasks: Sequence[Texts], version: int) -> Tokenizer:
    """One of a kind such as bpe:8192, trained on them all."""
    files = [file for texts in tasks for file in texts.files]
    if name == "bytes" or _is_small(files):
        return _train(name, tasks, version)
    folder_now = functools.partial(entry, "tokenizers", files, _key(tasks, version), name, version)
    folder = folder_now()
    if not _has_tokenizer(folder):
        run_apart(_save_trained, files, out=folder, name=name, tasks=tasks, version=version)
        require_unchanged(files, folder, folder_now())
    return load_tokenizer(folder)


def _key(tasks: Sequence[Texts], version: int) -> str:
    return digest(
        [[each.kind.definition(), len(each.files), depends_on_order_of_names(each.files, version)] for each in tasks]
    )


def _train(name: str, tasks: Sequence[Texts], version: int) -> Tokenizer:
    if len(tasks) > 1 and name != "bytes":
        tasks = sorted(tasks, key=lambda texts: count_examples(texts, version))
    return train_on_texts(name, tasks)


def _has_tokenizer(folder: Path) -> bool:
    with suppress(Damaged):
        return bool(read_plan(folder))
    return False


def _save_trained(files: Sequence[AnyPath], out: Path, name: str, tasks: Sequence[Texts], version: int) -> None:
    with writing_to(out), locked(out, PLAN):
        if not _has_tokenizer(out):  # Another process may have had the lock.
            _train(name, tasks, version).save(out / "tokenizer")
            write_record(out / PLAN, {"trained": name, "tokenizer_sha256": tokenizer_checksum(out)})
