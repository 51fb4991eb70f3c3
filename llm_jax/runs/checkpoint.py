"""One checkpoint: a folder for each tree of arrays, and a summary with their checksums."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from llm_jax import storage
from llm_jax.runs.arrays import ArrayFolder, HostArray, Keys, leaves_by_keys, to_host
from llm_jax.runs.checksums import checksums_and_finite
from llm_jax.runs.run import SUMMARY_FILE, read_summary
from llm_jax.runs.storage_faults import blames_the_machine, reason
from llm_jax.sharding import hosts
from llm_jax.storage import AnyPath

Trees = dict[str, Any]  # "params", and for training "optimizer", which may be empty

_SHOWN = 2  # arrays of a difference


class NotFinite(Exception):
    pass


class DamagedCheckpoint(Exception):
    pass


class Unreadable(Exception):
    """For a reason that says nothing of the files."""


class OtherTree(Exception):
    """The files agree with each other, but not with the tree that is asked for."""

    def __init__(self, tree: str, difference: str) -> None:
        super().__init__(difference)
        self.tree = tree


class Snapshot(NamedTuple):
    summary: dict[str, Any]
    trees: dict[str, dict[Keys, HostArray]]


def snapshot(trees: Trees, step: int, labels: dict[str, Any] | None = None) -> Snapshot:
    """This process's part of a checkpoint, on the host. All processes take part."""
    leaves = _named_leaves(trees)
    checksums, finite = checksums_and_finite(list(leaves.values()))
    for (name, leaf), is_finite in zip(leaves.items(), finite, strict=True):
        if leaf.ndim and not is_finite:  # A scalar may be infinite by design, as the best loss so far is at first.
            raise NotFinite(f"{name} is not finite")
    shardings = {name: leaf.sharding for name, leaf in leaves.items()}
    summary = {
        "step": step,
        "mesh": dict(next(iter(shardings.values())).mesh.shape),
        "specs": {name: list(sharding.spec) for name, sharding in shardings.items()},
        "checksums": dict(zip(leaves, checksums, strict=True)),
    }
    if labels:
        summary["labels"] = labels
    arrays = {name: to_host(tree) for name, tree in trees.items()}
    return Snapshot(summary, {name: tree for name, tree in arrays.items() if tree})


def write(
    taken: Snapshot,
    folder: AnyPath,
    claim: storage.Claim,
    other_files: dict[str, bytes] | None = None,
    channel: str = "main",
) -> None:
    """All processes take part, and all fail if one does. The summary comes last."""

    def write_own_part() -> None:
        for name, arrays in taken.trees.items():
            ArrayFolder(folder / name, claim.confirm).write(arrays, jax.process_index())

    def finish() -> None:
        for name, arrays in taken.trees.items():
            claim.confirm()
            ArrayFolder(folder / name, claim.confirm).join(arrays, jax.process_count())
        for name, content in {**(other_files or {}), SUMMARY_FILE: json.dumps(taken.summary).encode()}.items():
            claim.confirm()
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    together(write_own_part, channel)
    by_the_leader(finish, channel)


def together(work: Callable[[], None], channel: str = "main") -> None:
    """Every process does it, and waits for the others. A thread in the background needs a `channel` of its own."""
    try:
        work()
    except Exception as error:
        hosts.first_fault(reason(error), channel)
        raise
    if fault := hosts.first_fault("", channel):
        raise OSError(fault)


def by_the_leader(work: Callable[[], None], channel: str = "main") -> None:
    together(work if hosts.is_leader() else lambda: None, channel)


def read(folder: AnyPath, abstract: Trees, step: int) -> Trees:
    """On the shardings of `abstract`. All processes take part, and all find the same damage.

    A float32 weight may be asked for in bfloat16. Those are read, checked and cast one by one, so that the model is
    never whole in float32.
    """
    with _agreeing_on_damage():
        summary = read_summary(folder)
        if summary.get("step", step) != step:
            raise ValueError(f"it holds step {summary['step']}")
        folders = {name: ArrayFolder(folder / name) for name in abstract}
        stores = {name: _open_tree(folder, folders[name], name, tree, summary) for name, tree in abstract.items()}

    def read_checked(wanted: dict[Keys, jax.ShapeDtypeStruct]) -> dict[Keys, jax.Array]:
        arrays: dict[Keys, jax.Array] = {}
        with _agreeing_on_damage():
            for name, tree in traverse_util.unflatten_dict(wanted).items():
                arrays |= leaves_by_keys({name: folders[name].read(stores[name], tree)})
        checksums, _ = checksums_and_finite(list(arrays.values()))
        for path, checksum in zip(map("/".join, arrays), checksums, strict=True):
            if checksum != summary["checksums"][path]:
                raise DamagedCheckpoint(f"the checksum of {path} differs")
        return arrays

    leaves = leaves_by_keys(abstract)
    narrowed = [keys for keys, leaf in leaves.items() if _is_narrowed(keys, stores[keys[0]][keys[1:]], leaf)]
    as_they_are = {keys: leaf for keys, leaf in leaves.items() if keys not in narrowed}
    arrays = read_checked(as_they_are) if as_they_are else {}
    for keys in narrowed:
        wide = leaves[keys].update(dtype=jnp.float32)
        arrays[keys] = jax.block_until_ready(read_checked({keys: wide})[keys].astype(jnp.bfloat16))
    return jax.tree.unflatten(jax.tree.structure(abstract), [arrays[keys] for keys in leaves])


@contextlib.contextmanager
def _agreeing_on_damage() -> Iterator[None]:
    fault = ""
    try:
        yield
    except (OtherTree, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Damage shows through many types.
        fault = reason(error)
        if blames_the_machine(error):
            raise Unreadable(fault) from error
    if not hosts.all_agree(not fault):
        raise DamagedCheckpoint(fault or "another process could not read it")


def _is_narrowed(keys: Keys, store: Any, wanted: Any) -> bool:
    return keys[0] == "params" and store.dtype.numpy_dtype == np.float32 and wanted.dtype == jnp.bfloat16


def _open_tree(
    folder: AnyPath, arrays: ArrayFolder, name: str, abstract: Any, summary: dict[str, Any]
) -> dict[Keys, Any]:
    """Its stores, if they are those of the summary and of `abstract`."""
    listed = {path for path in summary["checksums"] if path.startswith(f"{name}/")}
    stores = arrays.open() if listed or (folder / name).exists() else {}
    stored = {"/".join((name, *keys)): _type(store.dtype.numpy_dtype, store.shape) for keys, store in stores.items()}
    if set(stored) != listed:
        raise ValueError("its arrays are not those of its summary")
    wanted = {}
    for keys, leaf in leaves_by_keys(abstract).items():
        is_narrowed = keys in stores and _is_narrowed((name, *keys), stores[keys], leaf)
        wanted["/".join((name, *keys))] = _type(np.float32 if is_narrowed else leaf.dtype, leaf.shape)
    if stored != wanted:
        raise OtherTree(name, f"It has {_only_in(stored, wanted)}, in place of {_only_in(wanted, stored)}.")
    return stores


def _named_leaves(trees: Trees) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in jax.tree.leaves_with_path(trees)}


def _type(dtype: Any, shape: tuple[int, ...]) -> str:
    return f"{np.dtype(dtype)}{list(shape)}"


def _only_in(types: dict[str, str], others: dict[str, str]) -> str:
    arrays = [f"{name} {kind}" for name, kind in types.items() if others.get(name) != kind]
    if not arrays:
        return "nothing"
    more = f" and {len(arrays) - _SHOWN} more" if len(arrays) > _SHOWN else ""
    return ", ".join(arrays[:_SHOWN]) + more
