"""The objective of each of a run's sources, and the one shape of batch that holds the rows of them all."""

from collections.abc import Sequence
from typing import get_args

import numpy as np

from llm_jax.data.batches.run_data import RunData
from llm_jax.data.batches.sources import Batch, OpenedSources, RowSource, name_of
from llm_jax.data.config import DataConfig, Source
from llm_jax.errors import UserError
from llm_jax.objectives.base import BatchShapes, MarksPrefix, Objective, RowLayout, RowSpec, Sample
from llm_jax.objectives.corpus import CorpusObjective
from llm_jax.settings.schema import Idle
from llm_jax.tokenizers.tokenizer import SENTINELS, Tokenizer


class Mixture:
    """Answers for a whole run what an `Objective` answers for one source. Most runs have a single objective."""

    def __init__(self, data: DataConfig, default: Objective) -> None:
        self._data = data
        self._default = default
        self.train = [_objective_of(source, data, default) for source in data.train]
        self.held_out = [_objective_of(source, data, default) for source in data.eval or ()]
        self.objectives = [each for number, each in enumerate(self.train) if each not in self.train[:number]]
        for source, objective in zip(data.eval or (), self.held_out, strict=True):
            if objective not in self.objectives:
                raise UserError(
                    f"{name_of(source)} in data.eval has the objective {objective.model_dump()}, and no source in "
                    "data.train does. Give it the `objective` or the `task` of one of them."
                )

    @property
    def sample(self) -> Sample:
        """That of the first held-out source."""
        return (self.held_out or self.train)[0].sample

    @property
    def marks_prefix(self) -> MarksPrefix:
        """The most that any objective asks for."""
        return max((objective.marks_prefix for objective in self.objectives), key=get_args(MarksPrefix).index)

    def idle_recipe_keys(self, spec: RowSpec) -> dict[str, Idle]:
        """The recipe's `objective` is idle if no source has it, and any other key if every objective ignores it."""
        own = [objective.idle_recipe_keys(spec) for objective in self.objectives]
        idle = {key: reason for key, reason in self._default.idle_recipe_keys(spec).items() if _of_objective(key)}
        idle |= {key: reason for key, reason in own[0].items() if not _of_objective(key) and all(key in o for o in own)}
        if self._default not in self.objectives:
            idle["objective"] = Idle("where every source has its own")
        return idle

    def refuse_idle_keys(self, spec: RowSpec) -> None:
        """Of the sources' own objectives."""
        for source, objective in zip(self._data.sources, self.train + self.held_out, strict=True):
            idle = objective.idle_recipe_keys(spec)
            idle |= {f"objective.{key}": reason for key, reason in objective.idle_keys().items()}
            for key, value in (source.objective or {}).items():
                if value is not None and f"objective.{key}" in idle:
                    reason = idle[f"objective.{key}"].reason
                    raise UserError(f"{name_of(source)}: objective.{key} has no effect {reason}. Remove it.")

    def layout(self, spec: RowSpec) -> RowLayout:
        layouts = {objective.layout(spec) for objective in self.objectives}
        lengths = {objective.decoder_length(spec) for objective in self.objectives}
        if "packed" in layouts:
            return "packed"
        return "padded" if "padded" in layouts or len(lengths) > 1 else "whole"

    def batch_shapes(self, spec: RowSpec, batch_size: int) -> BatchShapes:
        """Each array is as long as any objective needs it."""
        own_shapes = [each.batch_shapes(self._spec_for(each, spec), batch_size) for each in self.objectives]
        if len(own_shapes) == 1:
            return own_shapes[0]
        ids = np.dtype(np.int32)
        dtypes = {name: dtype for shapes in own_shapes for name, (_, dtype) in shapes.items()}
        if self.layout(spec) != "whole":
            dtypes |= {"segments": ids, "positions": ids} | ({"input_segments": ids} if spec.encoder_decoder else {})
        decoder_length = max(objective.decoder_length(spec) for objective in self.objectives)
        lengths = {name: spec.length if name.startswith("input") else decoder_length for name in dtypes}
        return {name: ((batch_size, lengths[name]), dtype) for name, dtype in dtypes.items()}

    def sentinels(self, spec: RowSpec) -> int:
        """Those that a tokenizer gets if it has none. A decoder's gets them only if an objective uses them."""
        needed = max(objective.sentinels(spec) for objective in self.objectives)
        return max(needed, SENTINELS) if needed or spec.encoder_decoder else 0

    def check_tokenizer(self, tokenizer: Tokenizer, spec: RowSpec) -> None:
        for objective in self.objectives:
            objective.check_tokenizer(tokenizer, spec)

    def make_tokenizer(self, kind: str, data: RunData) -> Tokenizer:
        """From the corpora, if there are any."""
        teachers = [each for each in self.objectives if isinstance(each, CorpusObjective)] or self.objectives
        return teachers[0].make_tokenizer(kind, self._part(data, teachers))

    def open_sources(
        self, data: RunData, tokenizer: Tokenizer, spec: RowSpec, *, batch_size: int, seed: int
    ) -> OpenedSources:
        """Each objective opens its own sources, which then go back into the recipe's order."""
        parts = []
        for objective in self.objectives:
            own_data, own_spec = self._part(data, [objective]), self._spec_for(objective, spec)
            parts.append(objective.open_sources(own_data, tokenizer, own_spec, batch_size=batch_size, seed=seed))
        if len(parts) == 1:
            return parts[0]
        shapes = self.batch_shapes(spec, batch_size)
        opened = OpenedSources(
            tokens=sum(part.tokens for part in parts),
            unknown=sum(part.unknown for part in parts),
            examples=sum(part.examples for part in parts),
            cut=sum(part.cut for part in parts),
            left_out=sum(part.left_out for part in parts),
        )
        for objective in self.train:
            part = parts[self.objectives.index(objective)]
            opened.train.append(WidenedRows(part.train.pop(0), shapes))
            opened.content.append(part.content.pop(0))
        # An objective with no source in `data.eval` holds out the tails of its own.
        for objective in self.held_out + [each for each in self.train if each not in self.held_out]:
            part = parts[self.objectives.index(objective)]
            opened.held_out.append(WidenedRows(part.held_out.pop(0), shapes))
        return opened

    def _spec_for(self, objective: Objective, spec: RowSpec) -> RowSpec:
        """A prefix LM may learn from rows that have no prefix, beside others that do."""
        if objective.marks_prefix == "never" and self.marks_prefix != "never":
            return spec._replace(prefix_lm=False)
        return spec

    def _part(self, data: RunData, objectives: Sequence[Objective]) -> RunData:
        """The sources that have one of these objectives."""
        train = [number for number, objective in enumerate(self.train) if objective in objectives]
        held_out = [number for number, objective in enumerate(self.held_out) if objective in objectives]
        if len(train) == len(self.train):
            return data
        changes = {
            "train": tuple(data.train[number] for number in train),
            "eval": tuple((data.eval or ())[number] for number in held_out) or None,
            # From the whole, so that a file which any source holds out is left out of all.
            "train_files": [data.train_files[number] for number in train],
            "eval_files": [data.eval_files[number] for number in held_out],
        }
        part = data.model_copy(update=changes)
        if isinstance(objectives[0], CorpusObjective) and all(source.objective for source in part.train):
            return part.model_copy(update={"task": None})  # `data.task` is for the other sources.
        return part


class WidenedRows:
    """A source's rows in a mixture's shapes. A row that had no segments becomes one, and padding follows it."""

    def __init__(self, rows: RowSource, shapes: BatchShapes) -> None:
        self._rows = rows
        self._shapes = shapes
        self.count, self.size, self.unit = rows.count, rows.size, rows.unit
        self.examples_per_row = rows.examples_per_row
        self.fetch = rows.fetch

    def take(self, indices: np.ndarray, shifts: np.ndarray, keys: np.ndarray) -> Batch:
        own = self._rows.take(indices, shifts, keys)
        width = own["tokens"].shape[1]
        implied = {"segments": np.ones(width), "positions": np.arange(width)}
        if "inputs" in own:
            implied["input_segments"] = np.ones(own["inputs"].shape[1])
        batch = {name: np.zeros((len(indices), shape[1]), dtype) for name, (shape, dtype) in self._shapes.items()}
        for name, array in (implied | own).items():
            if name in batch:
                batch[name][:, : array.shape[-1]] = array
        return batch


def _objective_of(source: Source, data: DataConfig, default: Objective) -> Objective:
    """Its own, or else the recipe's. If that is for plain text, a task beside a corpus takes text_to_text."""
    if source.objective:
        return Objective.parse(source.objective, f"The objective of {name_of(source)}")
    is_task = source.task or data.task
    if is_task and isinstance(default, CorpusObjective) and any(_is_corpus(each, data) for each in data.train):
        return Objective.parse({"name": "text_to_text"})
    return default


def _is_corpus(source: Source, data: DataConfig) -> bool:
    if source.objective:
        return isinstance(Objective.parse(source.objective, f"The objective of {name_of(source)}"), CorpusObjective)
    return not source.task and not data.task


def _of_objective(key: str) -> bool:
    return key.startswith("objective.")
