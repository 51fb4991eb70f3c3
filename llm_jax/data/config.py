"""A recipe's `data` group."""

from pathlib import Path
from typing import Any, Self

import pydantic

from llm_jax.errors import UserError
from llm_jax.settings.schema import Idle, Positive, Settings, Share, Size

DEFAULT_CORPUS = "python-docs"
DEFAULT_TOKENIZER = "bpe:8192"
SUITE_NAMES = ("glue", "superglue")  # Each stands for several sources.
READER_VERSION = 3  # The rules by which files become ids. docs/data.md lists what earlier versions do otherwise.
CORPUS_VERSION = 2  # The last that read corpora otherwise, and so the one that they are prepared by.


def stored_reader_version(record: dict[str, Any], source: str | Path) -> int:
    """That of a run's config, or of a record of prepared data. The first release stored none."""
    version = record.get("reader_version", 1)
    if version not in range(1, READER_VERSION + 1):
        raise UserError(
            f"{source} has reader version {version!r}, but this release reads up to {READER_VERSION}. Upgrade llm-jax."
        )
    return int(version)


def _is_none(value: object) -> bool:
    return value is None


class Source(Settings):
    """One corpus or task in a mixture."""

    path: tuple[str, ...]  # Files, globs, folders or prepared data.
    weight: Positive | None = None
    task: str | None = None
    # These two are stored only if they are given, so that a run without them has the config that it always had.
    objective: dict[str, Any] | None = pydantic.Field(default=None, exclude_if=_is_none)  # the keys of its own
    size: Positive | None = pydantic.Field(default=None, exclude_if=_is_none)  # what it counts as in mixing by size

    def __hash__(self) -> int:
        return hash((self.path, self.weight, self.task, self.size))

    @pydantic.field_validator("objective", mode="before")
    @classmethod
    def _name_or_keys(cls, value: Any) -> Any:
        keys = {"name": value} if isinstance(value, str) else value
        if keys is not None and not (isinstance(keys, dict) and "name" in keys):
            raise ValueError(f"should be a name, or keys such as {{name: span_corruption}}, not {value!r:.60}")
        return keys

    @pydantic.field_validator("path", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        paths = value if isinstance(value, list | tuple) else [value]
        if not paths or not all(isinstance(path, str | int | Path) and str(path).strip() for path in paths):
            raise ValueError(f"should be a path or a list of paths, not {value!r:.60}")
        return [str(path) for path in paths]


class DataConfig(Settings):
    train: tuple[Source, ...] = pydantic.Field(default=DEFAULT_CORPUS, validate_default=True)  # type: ignore[assignment]
    eval: tuple[Source, ...] | None = None
    holdout: Share | None = None  # The tail's share, if there is no `eval`.
    task: str | None = None  # For the sources that name none.
    column: str = "text"  # Where a table keeps its documents.
    tokenizer: str | None = None  # None: that of `init_from` or of prepared data, or else DEFAULT_TOKENIZER.
    # None: the tokenizer's own, or else `plain`. It is stored only if it is given.
    chat_template: str | None = pydantic.Field(default=None, exclude_if=_is_none)
    mixture_cap: Size | None = None  # With no weights, a source counts as min(size, cap) ** (1 / temperature).
    mixture_temperature: Positive = 1.0

    @pydantic.field_validator("train", "eval", mode="before")
    @classmethod
    def _as_sources(cls, value: Any) -> Any:
        """Bare paths make one source together. In a list with groups of keys, each entry is a source."""
        if value is None:
            return None
        entries = value if isinstance(value, list | tuple) else [value]
        if not any(isinstance(entry, dict | Source) for entry in entries):
            return [{"path": Source._one_or_many(value)}]
        return [entry if isinstance(entry, dict | Source) else {"path": entry} for entry in entries]

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        weighted = [source.weight is not None for source in self.train]
        if any(weighted) and not all(weighted):
            raise ValueError(
                "give every source in `train` a weight, or none, to mix them by size. A `size` sets one's own."
            )
        if any(weighted) and (self.mixture_cap or self.mixture_temperature != 1):
            raise ValueError("mixture_cap and mixture_temperature mix by size. Remove them, or the weights.")
        if any(weighted) and any(source.size for source in self.train):
            raise ValueError("a source's `size` is for mixing by size. Remove it, or the weights.")
        if any(source.size for source in self.eval or ()):
            raise ValueError("`size` has no effect in `eval`, whose sources are not mixed by size. Remove it.")
        if self.eval and self.holdout:
            raise ValueError("`eval` takes the place of the held-out tail. Set `eval` or `holdout` to null.")
        return self

    @property
    def sources(self) -> tuple[Source, ...]:
        """Those of `train`, and then those of `eval`."""
        return self.train + (self.eval or ())

    def idle_keys(self) -> dict[str, Idle]:
        idle = {}
        is_suite = (self.train[0].task or self.task or "").strip().lower() in SUITE_NAMES
        if len(self.train) == 1 and not is_suite:
            idle["mixture_cap"] = Idle("on a single source", released=True)
            idle["mixture_temperature"] = Idle("on a single source", released=True)
        elif self.train[0].weight:
            idle["mixture_temperature"] = Idle("on sources that have weights", released=True)
        if all(source.task for source in self.sources):
            idle["task"] = Idle("where every source names its own task", released=True)
        return idle
