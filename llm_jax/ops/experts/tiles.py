"""A device's tokens, sorted by expert and cut into tiles of one size.

Along `mesh.expert` all devices work in step. Each takes a tile for one of its own experts, and each has sent an equal
part of that tile. So the buffers keep their size however the tokens choose: a busy expert only takes more tiles.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

# The fewest and the most rows. A small tile waits for its matrices to be read, and a large one takes memory.
_ROWS = {"cpu": (64, 1024), "gpu": (512, 4096), "tpu": (512, 4096)}
_ROW_MULTIPLE = {"cpu": 16, "gpu": 128, "tpu": 128}
_HEADROOM = 9 / 8  # So many tiles hold a load that is up to an eighth over an even one:
_FEWEST_TILES = 3


def tile_rows(tokens: int, experts_per_token: int, num_experts: int, devices: int, platform: str) -> int:
    """Where each of the `devices` along `mesh.expert` has so many `tokens`. It is a multiple of `devices`."""
    fewest, most = _ROWS[platform]
    even_load = devices * tokens * experts_per_token / num_experts
    multiple = _ROW_MULTIPLE[platform]
    tiles = max(_FEWEST_TILES, math.ceil(_HEADROOM * even_load / most))
    rows = multiple * math.ceil(_HEADROOM * even_load / tiles / multiple)
    rows = min(max(rows, fewest), most)
    return devices * min(math.ceil(rows / devices), tokens)


class Tiles(struct.PyTreeNode):
    """A slot is one choice of one token. `expert` counts among a device's own, and `tile` among that expert's."""

    mesh_axes: tuple[str, ...] = struct.field(pytree_node=False)  # along which the experts are spread
    part: int = struct.field(pytree_node=False)  # rows of a tile that come from one device
    slots: jax.Array  # [N * C], sorted by expert
    starts: jax.Array  # [devices, X / devices]: where each expert's slots start among those
    loads: jax.Array  # the same shape: how many it has
    counts: jax.Array  # [X / devices], of tiles. All the devices agree on it.

    @classmethod
    def of(cls, choices: jax.Array, num_experts: int, mesh_axes: tuple[str, ...], platform: str) -> "Tiles":
        """`choices` [N, C] has `num_experts` where a token goes nowhere."""
        devices = jax.lax.axis_size(mesh_axes)
        tokens, experts_per_token = choices.shape
        part = tile_rows(tokens, experts_per_token, num_experts, devices, platform) // devices
        experts = choices.reshape(-1)
        loads = jax.nn.one_hot(experts, num_experts, dtype=jnp.int32).sum(0)
        starts = jnp.cumsum(loads) - loads
        loads, starts = loads.reshape(devices, -1), starts.reshape(devices, -1)
        fullest = jax.lax.pmax(loads.max(0), mesh_axes)
        return cls(mesh_axes, part, jnp.argsort(experts), starts, loads, (fullest + part - 1) // part)

    def most(self, tokens: int) -> int:
        """The sum of `counts` is never larger, however the tokens choose."""
        devices, own_experts = self.loads.shape
        if_all_chose_all = own_experts * math.ceil(tokens / self.part)
        return min(if_all_chose_all, devices * len(self.slots) // self.part + own_experts)

    def slots_of(self, expert: jax.Array, tile: jax.Array) -> jax.Array:
        """What this device gives to every device's tile. Padding has slots past the last, no two alike."""
        places = tile * self.part + jnp.arange(self.part)
        slots = jnp.take(self.slots, self.starts[:, expert, None] + places, mode="clip")
        padding = len(self.slots) + jnp.arange(slots.size).reshape(slots.shape)
        return jnp.where(places < self.loads[:, expert, None], slots, padding).reshape(-1)

    def send(self, arrays: Any, slots: jax.Array) -> Any:
        """The tile of each array, which has a row for each token or for each slot. Its padding is zeros."""

        def send_rows(array: jax.Array) -> jax.Array:
            slots_for_a_row = len(self.slots) // len(array)
            return self._exchange(jnp.take(array, slots // slots_for_a_row, axis=0, mode="fill", fill_value=0))

        return jax.tree.map(send_rows, arrays)

    def send_back(self, tile: jax.Array, slots: jax.Array, by_slot: jax.Array) -> jax.Array:
        """`by_slot`, with the rows that come back for `slots`."""
        return by_slot.at[slots].set(self._exchange(tile), mode="drop", unique_indices=True)

    def _exchange(self, rows: jax.Array) -> jax.Array:
        if not self.mesh_axes:
            return rows
        return jax.lax.all_to_all(rows, self.mesh_axes, split_axis=0, concat_axis=0, tiled=True)
