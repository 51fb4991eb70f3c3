"""The base of a run that froze weights: the model that holds them, and that its checkpoints leave out."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from flax import traverse_util

from llm_jax import storage, terminal
from llm_jax.data.readers.corpus import digest
from llm_jax.errors import UserError
from llm_jax.models.build import annotated_params
from llm_jax.models.config import ModelConfig
from llm_jax.models.freezing.config import LoraConfig
from llm_jax.models.freezing.partition import Partition, is_matrix, partition_of
from llm_jax.models.transformer import Params
from llm_jax.runs.address import BEST, Address, find_address
from llm_jax.runs.checksums import checksums_and_finite, rounded_checksums
from llm_jax.runs.model_handle import Opener, StoredModel
from llm_jax.runs.run import Run
from llm_jax.settings.schema import Settings
from llm_jax.sharding.axes import place


class Base(Settings):
    """As a run's config.yaml records it."""

    model: str  # a MODEL, by a name that holds in any working directory
    from_run: str | None  # the same from the run directory, for when the two are moved together
    step: int | None
    content: str

    @classmethod
    def of(cls, run: Run, name: str, step: int | None, content: str) -> "Base":
        model = absolute_name(at_step(name, step))
        return cls(model=model, from_run=_from_run(run, model), step=step, content=content)

    def places(self, run: Run) -> list[str]:
        """Where it may lie now."""
        is_inside = self.from_run == run.base_folder.name
        if self.from_run is None or not (is_inside or isinstance(run.path, Path)):  # A bucket has no "..".
            return [self.model]
        beside = str((run.path.resolve() / self.from_run).resolve())
        return list(dict.fromkeys([beside, self.model] if is_inside else [self.model, beside]))


class Pair(NamedTuple):
    base: str
    tuned: str  # a run, or peft's adapter


def split_pair(name: str) -> Pair | None:
    """BASE+RUN says where a run's or an adapter's base lies. A folder whose own name holds a + is taken as it is."""
    if "+" not in name or _is_there(name):
        return None
    for plus in reversed([index for index, character in enumerate(name) if character == "+"]):
        base, tuned = name[:plus], name[plus + 1 :]
        is_on_the_hub = tuned.count("/") == 1 and (base.count("/") == 1 or _is_there(base))
        if base and tuned and (_is_there(tuned) or is_on_the_hub):
            return Pair(base, tuned)
    return None


def _is_there(name: str) -> bool:
    try:
        return storage.path(name).exists() or find_address(name) is not None
    except storage.StorageError:
        raise
    except UserError:  # Read as one name, a pair may make no sense.
        return False


def absolute_name(name: str) -> str:
    """A Hub id stays as it is."""
    if pair := split_pair(name):
        return "+".join(map(absolute_name, pair))
    if address := find_address(name):
        return str(address._replace(run=Run(address.run.path.resolve())))
    path = storage.path(name)
    return str(path.resolve()) if path.exists() else name


def run_address(name: str) -> Address | None:
    """That of RUN, also in BASE+RUN. None for any other MODEL."""
    pair = split_pair(name)
    return find_address(pair.tuned if pair else name)


def at_step(name: str, step: int | None) -> str:
    """RUN and RUN@best become RUN@STEP if that is there, since they change as the run trains on. Other names stay."""
    address = run_address(name)
    if not address or address.which not in (None, BEST) or step not in address.run.saved_steps():
        return name
    pair, checkpoint = split_pair(name), str(Address(address.run, str(step)))
    return f"{pair.base}+{checkpoint}" if pair else checkpoint


def spare_from_pruning(base: Base, run: Run) -> None:
    """A base that is another run's checkpoint has to outlive that run's `checkpoint.keep`."""
    address = run_address(base.model)
    if address is None or base.step is None:
        return
    if base.step not in address.run.saved_steps():
        raise UserError(f"{address.run} has just deleted step {base.step:,}, which {run} needs. Start again.")
    try:
        address.run.keep_as_base(base.step, Run(run.path.resolve()))
    except (OSError, storage.StorageError) as error:
        terminal.warn(f"{run} needs {address}, which could not be marked to be kept ({error}). See that it stays.")


def _from_run(run: Run, model: str) -> str | None:
    home = run.path.resolve()
    if model == str(Run(home).base_folder):
        return run.base_folder.name
    on_one_disk = isinstance(home, Path) and model.startswith("/") and not split_pair(model)
    return os.path.relpath(model, str(home)) if on_one_disk else None


def own_base(run: Run, content: str) -> Base:
    """That of a run which keeps its base in its own directory."""
    folder = Run(run.path.resolve()).base_folder
    return Base(model=str(folder), from_run=folder.name, step=None, content=content)


def stored_base(run: Run) -> Base:
    return Base.parse(run.read_config().get("base"), f"{run.config_file}: base")


def is_gone(run: Run) -> bool:
    """Whether nothing lies where the run's base was."""
    return not any(_is_there(name) for name in stored_base(run).places(run))


def stored_partition(run: Run) -> Partition:
    recipe = run.read_config()
    lora = LoraConfig.parse(recipe["lora"], f"{run}: lora") if recipe.get("lora") else None
    return partition_of(ModelConfig.parse(recipe["model"], f"{run}: model"), lora, tuple(recipe.get("freeze") or ()))


def content_of(params: Params, model: StoredModel | None = None) -> str:
    """A digest of the weights that were read from `model`, the same on any mesh and in either held type."""
    if model and model.content:
        return model.content
    leaves = dict(sorted(traverse_util.flatten_dict(params).items()))
    matrices = rounded_checksums([leaf for path, leaf in leaves.items() if is_matrix(path)])
    others = [leaf for path, leaf in leaves.items() if not is_matrix(path)]
    return digest([matrices, checksums_and_finite(others)[0] if others else []])


def read_base(run: Run, abstract: Params, open_model: Opener, moved_to: str | None) -> tuple[Params, StoredModel]:
    """The weights that `run` was trained on top of, like `abstract`, and the model in which they were found."""
    base = stored_base(run)
    faults: list[str] = []  # A base that has changed comes first: it says more than a place that is empty.
    for name in [moved_to] if moved_to else base.places(run):
        try:
            model = open_model(at_step(name, base.step))
            params = _read_if_the_same(model, base, abstract)
        except storage.StorageError:
            raise
        except _Changed as error:
            faults.insert(0, str(error))
        except UserError as error:
            faults.append(str(error))
        else:
            return params, model
    raise UserError(
        f"{run} holds only the weights that it trained, and needs its base {base.model} for the rest. {faults[0]}\n"
        f"If that model now lies elsewhere, name this one as BASE+{run}, or record the new place with "
        f"`llm-jax train {run.config_file} init_from=BASE`."
    )


class _Changed(UserError):
    pass


def _read_if_the_same(model: StoredModel, base: Base, abstract: Params) -> Params:
    if _shapes(annotated_params(model.config)) != _shapes(abstract):
        raise _Changed(f"{model.name} is a model of another shape.")
    params = model.read(abstract)
    if content_of(params, model) == base.content:
        return params
    if base.step and model.step and model.step != base.step:
        raise _Changed(f"It was trained on step {base.step:,}, but {model.name} is step {model.step:,}.")
    raise _Changed(f"The weights of {model.name} are not the ones that it was trained on.")


def _shapes(tree: Params) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]


def read_merged(
    run: Run, read_trained: Callable[[Params], Params], abstract: Params, open_model: Opener, moved_to: str | None
) -> tuple[Params, str]:
    """A run's checkpoint and its base as one plain model like `abstract`, and the digest of its content."""
    partition = stored_partition(run)
    mesh = jax.tree.leaves(abstract)[0].sharding.mesh
    trained = read_trained(place(partition.annotated_trained(), mesh))
    frozen = partition.split(read_base(run, abstract, open_model, moved_to)[0])[1]
    checksums, _ = checksums_and_finite(jax.tree.leaves(trained))
    content = digest([stored_base(run).content, sorted(partition.trained.items()), partition.scale, checksums])
    return held_as(partition.merge(trained, frozen), abstract), content


def held_as(arrays: Any, abstract: Any) -> Any:
    """An array that has its type and its layout already is not copied."""
    return jax.tree.map(lambda array, leaf: jax.device_put(array.astype(leaf.dtype), leaf.sharding), arrays, abstract)
