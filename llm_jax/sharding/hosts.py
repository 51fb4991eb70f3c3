"""What each process does when several share a mesh. With one process, all of it is trivial."""

import collections
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.distributed import global_state  # Its key-value store has no public name.
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from llm_jax.sharding.axes import sharding, shards

_largest = jax.jit(jnp.max)
_meetings: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
_MEETING_MILLISECONDS = 2 * 3600 * 1000  # A large model on slow storage takes long to save.


def is_leader() -> bool:
    """The one process that logs and looks after the run directory."""
    return jax.process_index() == 0


def largest_later(number: int) -> Callable[[], int]:
    """Queues the search for the largest of the processes' int32s, and gives a function that waits for it.

    Not by `process_allgather`, which before jax 0.12.2 takes each process's devices to be consecutive.
    """
    if jax.process_count() == 1:
        return lambda: number
    mesh = Mesh(np.array(jax.devices()), "devices")
    everywhere = NamedSharding(mesh, PartitionSpec("devices"))
    with jax.set_mesh(mesh):
        ours = np.array([number], np.int32)
        numbers = jax.make_array_from_callback((jax.device_count(),), everywhere, lambda _: ours)
        return functools.partial(int, _largest(numbers))


def smallest(number: int) -> int:
    return -largest_later(-number)()


def all_agree(condition: bool) -> bool:
    """Whether `condition` holds on every process. Each waits here for the others."""
    return bool(smallest(int(condition)))


def first_fault(fault: str, channel: str = "main") -> str:
    """One of the processes' faults, or "" if none has any. Each waits here for the others.

    It uses no device, so it may be called beside the training steps, by one thread for each `channel`.
    """
    if jax.process_count() == 1:
        return fault
    store: Any = global_state.client
    meeting = f"llm_jax/meetings/{channel}/{next(_meetings[channel])}"
    if fault:
        store.key_value_set(f"{meeting}/{jax.process_index()}", f"process {jax.process_index()}: {fault}")
    store.wait_at_barrier(meeting, _MEETING_MILLISECONDS)
    return fault or next((text for _, text in store.key_value_dir_get(f"{meeting}/")), "")


def all_same(text: str) -> bool:
    """Whether every process has this text."""
    checksum = zlib.crc32(text.encode(errors="replace")) >> 1
    return all_agree(checksum == from_leader(checksum))


def from_leader(number: int) -> int:
    return smallest(number if is_leader() else np.iinfo(np.int32).max)


def local_rows(mesh: Mesh, batch_size: int) -> np.ndarray:
    """The indices, in order, of the rows of a batch that this host's devices hold."""
    rows = np.arange(batch_size)
    indices = sharding(["batch"], mesh).addressable_devices_indices_map(rows.shape).values()
    return np.unique(np.concatenate([rows[index] for index in indices]))


def batch_sharding(shape: tuple[int, ...], mesh: Mesh | AbstractMesh) -> NamedSharding:
    """A program's arguments need equal parts. Other rows, such as T5's 114 targets, go in whole and are cut inside."""
    is_divided = shape[1] % shards("length", mesh.shape) == 0
    return sharding(["batch", "length" if is_divided else None], mesh)


def global_batch(local: dict[str, np.ndarray], mesh: Mesh, batch_size: int) -> dict[str, jax.Array]:
    """Puts this host's `local_rows`, which are whole, on its devices, as parts of arrays over the whole mesh."""
    shapes = {name: (batch_size, array.shape[1]) for name, array in local.items()}
    shardings = {name: batch_sharding(shape, mesh) for name, shape in shapes.items()}
    return jax.make_array_from_process_local_data(shardings, local, shapes)
