"""A suite in `data.train` or `data.eval` stands for a source for each of its tasks."""

from llm_jax import terminal
from llm_jax.data.config import READER_VERSION, DataConfig, Source
from llm_jax.data.readers.kinds import load_kind
from llm_jax.data.readers.suites import FoundSet, Suite, SuiteFolder, suite_named
from llm_jax.data.store.task_cache import count_examples
from llm_jax.data.store.task_examples import Texts


class SuiteSource(Source):
    """One task of a suite."""

    validation: tuple[str, ...] = ()  # Files to hold out in place of its tail.


def expand_train(data: DataConfig) -> tuple[Source, ...]:
    sources: list[Source] = []
    for source in data.train:
        suite = _suite_of(source, data.task)
        sources.extend(_training_sources(suite, source, data) if suite else [source])
    return tuple(sources)


def expand_eval(data: DataConfig) -> tuple[Source, ...] | None:
    """The validation sets of the tasks that a suite trains on."""
    sources: list[Source] = []
    for source in data.eval or ():
        suite = _suite_of(source, held_out_task(data))
        if not suite:
            sources.append(source)
            continue
        found = SuiteFolder(suite, source.path).validation_sets()
        trained = {member.task for member in suite.members if member.trained}
        sources.extend(_source_of(part, source) for part in found.sets if part.task in trained)
    return tuple(sources) or None


def held_out_task(data: DataConfig) -> str | None:
    """For a held-out source that names none: `data.task`, or else the one that all training sources share."""
    if data.task:
        return data.task
    tasks = {source.task for source in data.train}
    return tasks.pop() if len(tasks) == 1 else None


def _suite_of(source: Source, usual_task: str | None) -> Suite | None:
    is_corpus = source.objective is not None and source.objective["name"] != "text_to_text"
    return suite_named(source.task or (None if is_corpus else usual_task))


def _training_sources(suite: Suite, whole: Source, data: DataConfig) -> list[Source]:
    folder = SuiteFolder(suite, whole.path)
    found = folder.training_sets()
    if found.missing:
        terminal.warn(f"{folder.path} lacks {', '.join(found.missing)}. The rest of {suite.name} is trained on.")
    for member in suite.members:
        is_added_by_t5 = member.trained and not member.averaged
        if is_added_by_t5 and member.task not in (part.task for part in found.sets):
            terminal.note(f"T5 also trains on {member.folders[0]} with {suite.name}, but {folder.path} has none.")
    holds_out_validation = not data.eval and not data.holdout
    sources: list[Source] = []
    for part, share in zip(found.sets, _shares(found.sets, whole), strict=True):
        validation = folder.validation_sets_of(part.task)
        if validation.missing and not validation.sets and holds_out_validation:
            terminal.warn(
                f"{folder.path} lacks {', '.join(validation.missing)}, so its training set's tail is held out."
            )
        changes = {
            "weight": whole.weight and whole.weight * share,
            "size": whole.size and whole.size * share,
            "validation": [str(file) for held_out in validation.sets for file in held_out.files],
        }
        sources.append(SuiteSource.parse(dict(_source_of(part, whole)) | changes))
    return sources


def _source_of(part: FoundSet, whole: Source) -> Source:
    return whole.replace(path=[str(file) for file in part.files], task=part.task)


def _shares(sets: list[FoundSet], whole: Source) -> list[float]:
    """Of the suite's own weight or size. Where it has neither, the mixture goes by sizes, and nothing is read here."""
    if not whole.weight and not whole.size:
        return [1.0] * len(sets)
    tasks = [Texts(load_kind(part.task, READER_VERSION), part.files) for part in sets]
    sizes = [max(count_examples(texts, READER_VERSION), 1) for texts in tasks]
    return [size / sum(sizes) for size in sizes]
