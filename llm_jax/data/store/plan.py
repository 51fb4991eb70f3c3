"""What all the parts of prepared data agree on: the files, what is read from them, and the tokenizer."""

import itertools
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from llm_jax import storage, terminal
from llm_jax.data.readers.corpus import PLAN, digest
from llm_jax.data.store.content import Content
from llm_jax.data.store.ownership import has_inputs, lock, shard_records, wait_for_another, writing_to
from llm_jax.data.store.pages import Damaged, write_record
from llm_jax.data.store.shard_writer import gives_the_same_tokens, name_group, salt_of
from llm_jax.data.store.token_store import read_plan, stored_tokenizer, tokenizer_checksum
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath, Claim, Taken
from llm_jax.tokenizers.tokenizer import Tokenizer


def settle_plan(
    out: AnyPath,
    files: Sequence[AnyPath],
    tokenizer: Tokenizer | str,
    content: Content,
    own: Sequence[range] | None = None,
) -> dict[str, Any]:
    """The first process to come saves the tokenizer and the plan. All others must have been asked for the same.

    `own` has the numbers of a part's files. No others are read, unless a tokenizer is trained.
    """
    wanted: dict[str, Any] = {
        "files": len(files),
        "names": digest([file.name for file in files]),
        **content.plan_keys(),
        "trained": tokenizer if isinstance(tokenizer, str) else None,
    }
    if all(file.is_file() for file in files):
        wanted["sizes"] = digest([file.stat().st_size for file in files])
    if content.version > 1:
        wanted["reader_version"] = content.version
    own_numbers = set(range(len(files)) if own is None else itertools.chain.from_iterable(own))

    def compare() -> tuple[dict[str, Any] | None, set[str], list[dict[str, Any]]]:
        """The stored plan, its keys that differ, and the records of the shards that must not be lost."""
        shards = [record for record in shard_records(out) if record["tokens"]]  # An empty one is no loss.
        try:
            plan = read_plan(out)
        except Damaged:
            return None, set(wanted), shards
        changed = _changed_keys(out, plan, wanted, tokenizer, content)
        if shards and "trained" in changed and changed.isdisjoint(content.plan_keys()):
            raise _prepared_with(out, content.other_tokenizer)
        # A file that stopped the last attempt has no shard, and may have been corrected since.
        if shards and changed - {"sizes"}:
            raise _prepared_with(out, f"other files, or another {content.decided_by}")
        _check_inputs(out, shards, files, own_numbers, content, stored_tokenizer(out))
        return plan, changed, shards

    def write(shards_without_a_plan: list[dict[str, Any]], claim: Claim) -> dict[str, Any]:
        chosen = _train_on_files(tokenizer, files, content) if isinstance(tokenizer, str) else tokenizer
        if shards_without_a_plan:  # Then only they tell what the folder holds.
            if _checksum_when_saved(chosen) not in [record["tokenizer_sha256"] for record in shards_without_a_plan]:
                raise _prepared_with(out, "another tokenizer")
            _check_inputs(out, shards_without_a_plan, files, own_numbers, content, chosen)
        claim.confirm()
        with storage.local_output(out / "tokenizer") as folder:
            chosen.save(folder)
        write_record(out / PLAN, wanted | content.plan_labels() | {"tokenizer_sha256": tokenizer_checksum(out)})
        return read_plan(out)

    with writing_to(out):
        attempts = itertools.count()
        while True:
            plan, changed, shards = compare()  # With no lock, so that many hosts do not queue only to agree.
            if plan and not changed:
                return plan
            with suppress(Taken), lock(out, PLAN) as claim:
                plan, changed, shards = compare()
                return plan if plan and not changed else write([] if plan else shards, claim)
            wait_for_another(out, next(attempts))


def _changed_keys(
    out: AnyPath, plan: dict[str, Any], wanted: dict[str, Any], tokenizer: Tokenizer | str, content: Content
) -> set[str]:
    changed = {key for key in wanted if wanted[key] != plan.get(key)}
    if not changed.isdisjoint(content.plan_keys()):  # Then the stored tokenizer may not even suit the content.
        return changed
    stored = stored_tokenizer(out)
    asked_for = content.fit_tokenizer(stored) if isinstance(tokenizer, str) else tokenizer
    if content.tokenizer_key(asked_for) != content.tokenizer_key(stored):
        return changed | {"trained"}
    return changed if isinstance(tokenizer, str) else changed - {"trained"}  # It has the same ids, however it was made.


def _prepared_with(out: AnyPath, other: str) -> UserError:
    return UserError(f"{out} was prepared with {other}. Choose another folder, or delete this one.")


def _checksum_when_saved(tokenizer: Tokenizer) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save(Path(scratch, "tokenizer"))
        return tokenizer_checksum(Path(scratch))


def _check_inputs(
    out: AnyPath,
    shards: list[dict[str, Any]],
    files: Sequence[AnyPath],
    own_numbers: set[int],
    content: Content,
    tokenizer: Tokenizer,
) -> None:
    """Refuses files other than those that a part's shards were made from, whatever their names and sizes."""
    for record in shards:
        first = record["first_file"]
        if first + record["files"] > len(files):
            raise _prepared_with(out, "other files")
        group = files[first : first + record.get("files_read", record["files"])]
        if own_numbers.isdisjoint(range(first, first + len(group))) or not all(file.is_file() for file in group):
            continue
        if "inputs_digest" in record:
            is_same = has_inputs(record, group, content.key)
        elif record["salt"] == salt_of(group, content, record["tokenizer_sha256"]):
            is_same = True
        else:
            terminal.note(f"Comparing {name_group(group)} with what is prepared.")
            is_same = gives_the_same_tokens(record, group, content, tokenizer)
        if not is_same:
            raise _prepared_with(out, f"other files: the text of {name_group(group)} is not the same")


def _train_on_files(name: str, files: Sequence[AnyPath], content: Content) -> Tokenizer:
    absent = [file for file in files if not file.is_file()]
    if absent and name != "bytes":
        raise UserError(
            f"To train {name} takes all the files, and {absent[0]} is not here. "
            "Give --tokenizer a model, a tokenizer file or other prepared data."
        )
    return content.fit_tokenizer(content.train_tokenizer(name, files))
