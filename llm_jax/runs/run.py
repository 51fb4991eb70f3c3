"""A run directory. docs/formats.md describes it."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from llm_jax import storage, terminal
from llm_jax.errors import UserError
from llm_jax.runs.config_file import (
    check_version,
    checksum_when_written,
    pop_checksum,
    tokenizer_checksum,
    write_config,
    write_tokenizer,
)
from llm_jax.settings.yaml_files import read_yaml
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.tokenizer import Tokenizer

FORMAT_VERSION = 1
# Beside the recipe's keys.
OWN_KEYS = (
    "base",
    "checksum",
    "format_version",
    "fingerprints",
    "reader_version",
    "started_from",
    "tokenizer_checksum",
    "tracking_id",
)
SUMMARY_FILE = "summary/metadata"  # in a checkpoint
_AS_A_BASE = b"It holds the frozen weights of"


class Best(NamedTuple):
    step: int
    value: float


class Run:
    """Owns the directory: no other code knows the name of anything in it. It need not exist yet."""

    def __init__(self, path: str | AnyPath) -> None:
        self.path = storage.path(path)
        self.config_file = self.path / "config.yaml"
        self.tokenizer_folder = self.path / "tokenizer"
        self.checkpoints_folder = self.path / "checkpoints"
        self.metrics_file = self.path / "metrics.jsonl"
        self.events_folder = self.path / "events"
        self.base_folder = self.path / "frozen_base"  # for frozen weights that are stored nowhere else
        self.lock_file = self.path / ".lock"
        self.held_claim = storage.Claim()  # Each write confirms it first.
        self._checkpoints = storage.WholeFolders(self.checkpoints_folder, SUMMARY_FILE)

    def __str__(self) -> str:
        return str(self.path)

    def absolute(self) -> "Run":
        """The same run, wherever the working directory moves."""
        run = Run(self.path.absolute())
        run.held_claim = self.held_claim
        return run

    def exists(self) -> bool:
        """Also true of a run that has lost its config.yaml, so that it is reported as one."""
        if not self.checkpoints_folder.is_dir():
            return False
        return self.config_file.is_file() or any(self.checkpoints_folder.glob("*/summary"))

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Keeps other runs out. It is the first write, so it also finds a missing bucket or a missing right."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(storage.folder_while_used(self.path))
                self.held_claim = stack.enter_context(storage.claim(self.lock_file, keep_file=self.exists))
            except storage.Taken:
                raise UserError(f"Another run is using {self}. Stop it, or choose another run_dir.") from None
            except OSError as error:
                fault = "it is a file" if self.path.is_file() else error.strerror
                raise UserError(
                    f"Cannot write in run_dir {self}: {fault}. Choose a folder that you can write in."
                ) from None
            if self.exists():
                self.read_config()
            else:
                self._refuse_foreign_files()
            yield

    def _refuse_foreign_files(self) -> None:
        ours = (self.config_file, self.tokenizer_folder, self.metrics_file, self.events_folder, self.base_folder)
        taken = [path for path in ours if path.is_file() or (path.is_dir() and any(path.iterdir()))]
        if self.checkpoints_folder.is_file() or not self._checkpoints.is_empty():
            taken.append(self.checkpoints_folder)
        if taken:
            raise UserError(f"{self} is not a whole run directory, yet holds {taken[0].name}. Choose another run_dir.")

    # The recipe and the tokenizer

    def read_config(self) -> dict[str, Any]:
        """The resolved recipe, with `format_version` and `fingerprints` beside its keys."""
        file = self.config_file
        try:
            config = read_yaml(file)
        except FileNotFoundError:
            raise self._damaged_config(f"{file} is missing.") from None
        except storage.StorageError:
            raise
        except UserError as error:
            raise self._damaged_config(str(error)) from None
        check_version(config, self.path, FORMAT_VERSION)
        if "format_version" not in config or not isinstance(config.get("model"), dict):
            raise self._damaged_config(f"{file} is damaged, or is not llm-jax's: it lacks format_version or model.")
        if not pop_checksum(config):
            raise self._damaged_config(
                f"{file} is damaged, or was edited. To change a setting, give key=value to `train`. "
                "To keep the file as it is now, delete its checksum line."
            )
        return config

    def config_to_resume(self) -> dict[str, Any] | None:
        """None if there is no checkpoint, so that training starts afresh."""
        return self.read_config() if self.saved_steps() else None

    def _damaged_config(self, fault: str) -> UserError:
        spares = [self.spare_config_file(step) for step in self.saved_steps()]
        newest = next((spare for spare in spares if spare.is_file()), None)
        return UserError(f"{fault} To mend it, copy {newest} to {self}." if newest else fault)

    def tokenizer_is_whole(self) -> bool:
        expected = self.read_config().get("tokenizer_checksum")
        return expected is None or expected == tokenizer_checksum(self.tokenizer_folder)

    def write(self, config: dict[str, Any], tokenizer: Tokenizer | None) -> None:
        """Writes config.yaml and, if one is given, the tokenizer, which counts only with the checksum in the first."""
        checksum = checksum_when_written(tokenizer) if tokenizer else tokenizer_checksum(self.tokenizer_folder)
        self.held_claim.confirm()
        storage.remove_tree(self.path / ".partial")  # of an earlier release
        self._checkpoints.create()
        write_config(self.config_file, {"format_version": FORMAT_VERSION, **config, "tokenizer_checksum": checksum})
        if tokenizer:
            self.held_claim.confirm()
            storage.remove_tree(self.tokenizer_folder)
            write_tokenizer(self.tokenizer_folder, tokenizer)

    # The checkpoints. `saver` and `restoring` write and read their arrays.

    def saved_steps(self) -> list[int]:
        """Those that are whole, the newest first."""
        names = self._checkpoints.names()
        return sorted((int(name) for name in names if re.fullmatch(r"[1-9][0-9]*", name)), reverse=True)

    def checkpoint_folder(self, step: int) -> AnyPath:
        return self.checkpoints_folder / str(step)

    def begin_checkpoint(self, step: int) -> None:
        self.held_claim.confirm()
        self._checkpoints.begin(str(step))

    def draft_folder(self, step: int) -> AnyPath:
        """Where a checkpoint's files go, between its beginning and its finish."""
        return self._checkpoints.draft(str(step))

    def finish_checkpoint(self, step: int) -> None:
        self.held_claim.confirm()
        self._checkpoints.finish(str(step))

    @staticmethod
    def is_checkpoint(folder: AnyPath) -> bool:
        return (folder / "summary").is_dir() and (folder / "params").is_dir()

    def spare_config_file(self, step: int) -> AnyPath:
        return self.checkpoint_folder(step) / self.config_file.name

    def read_summary(self, step: int) -> dict[str, Any]:
        return read_summary(self.checkpoint_folder(step))

    def labels(self, step: int) -> dict[str, Any]:
        """Why a checkpoint was saved: as a `milestone`, or as the `best` so far. A damaged one has none."""
        try:
            return dict(self.read_summary(step).get("labels", {}))
        except storage.StorageError:
            raise
        except (FileNotFoundError, ValueError, TypeError, AttributeError):
            return {}

    def best_checkpoints(self) -> dict[str, Best]:
        """By each figure that the run has judged by. The newest with the label is the best."""
        bests: dict[str, Best] = {}
        for step in self.saved_steps():
            for figure, value in self.labels(step).get("best", {}).items():
                bests.setdefault(figure, Best(step, value))
        return bests

    def newest_step_before(self, step: int) -> int | None:
        return next((saved for saved in self.saved_steps() if saved < step), None)

    def keep(self, step: int, reason: str) -> bool:
        """Marks a checkpoint, so that `prune` spares it in every later start too. False if it was marked already."""
        mark = self.keep_file(step)
        if mark.exists():
            return False
        self.held_claim.confirm()
        storage.write_whole(mark, f"{reason} Delete this file, and checkpoint.keep applies again.\n".encode())
        return True

    def keep_as_base(self, step: int, tuned: "Run") -> None:
        """Marks a checkpoint that `tuned` cannot do without. This run may be under way meanwhile."""
        reasons = self._reasons_to_keep(step)
        reason = _AS_A_BASE + f" {tuned}, which is lost without it.\n".encode()
        if reason not in reasons:
            storage.write_whole(self.keep_file(step), reasons + reason)

    def stop_keeping(self, step: int) -> None:
        """Unless it has become another run's base."""
        if _AS_A_BASE not in self._reasons_to_keep(step):
            self.held_claim.confirm()
            self.keep_file(step).unlink(missing_ok=True)

    def _reasons_to_keep(self, step: int) -> bytes:
        mark = self.keep_file(step)
        return mark.read_bytes() if mark.exists() else b""

    def keep_file(self, step: int) -> AnyPath:
        return self.checkpoint_folder(step) / "KEEP"

    def prune(self, count: int, good_before: int) -> None:
        """Spares the newest `count` checkpoints, the newest known to be good, the best, milestones and marked ones."""
        good = self.newest_step_before(good_before)
        older = [step for step in self.saved_steps()[count:] if step != good and not self.keep_file(step).exists()]
        for step in older:
            if not self._is_milestone_or_best(step):
                self.held_claim.confirm()
                self._checkpoints.delete(str(step))

    def _is_milestone_or_best(self, step: int) -> bool:
        labels = self.labels(step)
        if labels.get("milestone"):
            return True
        return "best" in labels and any(best.step == step for best in self.best_checkpoints().values())

    def tidy(self, step: int) -> None:
        """Before training goes on from `step`: sets later checkpoints aside, and deletes what a kill left behind."""
        folder = self.checkpoints_folder
        self.held_claim.confirm()
        self._checkpoints.clear_remains()
        for unfinished in folder.glob("*.orbax-checkpoint-tmp*"):  # of an earlier release
            storage.remove_tree(unfinished)
        for later in [saved for saved in self.saved_steps() if saved > step]:
            aside = _free_name(folder / f"damaged-{later}")
            self.held_claim.confirm()
            self._checkpoints.rename(str(later), aside.name)
            terminal.note(f"Set the damaged checkpoint aside as {aside}.")


def _free_name(wanted: AnyPath) -> AnyPath:
    path, number = wanted, 0
    while path.exists():
        number += 1
        path = wanted.with_name(f"{wanted.name}-{number}")
    return path


def read_summary(checkpoint: AnyPath) -> dict[str, Any]:
    """The `mesh` that a checkpoint was saved on, and each leaf's partition spec (`specs`) and checksum."""
    return json.loads((checkpoint / SUMMARY_FILE).read_bytes())
