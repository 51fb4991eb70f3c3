"""What a block is given beside its input. It passes this on to its sublayers, and rarely needs to look inside."""

import zlib

import jax
from flax import struct

from llm_jax.layers.config import Execution, Initializers
from llm_jax.ops.attention.mask import Mask
from llm_jax.ops.dropout import fold_in
from llm_jax.ops.positions import Rotation

# Released runs keep their dropout masks, so these names keep their numbers.
_DROPOUT_SITES = {"attention": 0, "cross_attention": 2, "feed_forward": 4}


class Context(struct.PyTreeNode):
    execution: Execution = struct.field(pytree_node=False)
    initializers: Initializers = struct.field(pytree_node=False)
    train: bool = struct.field(pytree_node=False)
    positions: jax.Array  # [B or 1, T], counted from the start of each packed example
    mask: Mask
    bias: jax.Array | None = None  # [H, T + S - 1], one for each diagonal of the scores
    rotation: Rotation | None = None
    encoded: jax.Array | None = None  # [B, S, D], the encoder's output
    encoded_mask: Mask | None = None  # None where there is no encoder to attend to
    seeds: jax.Array | None = None  # [B], for dropout; None turns it off
    layer: jax.Array | int = 0  # counted from 0
    max_length: int = struct.field(pytree_node=False, default=0)  # the model's

    def dropout_seeds(self, sublayer: str | None) -> tuple[jax.Array | None, jax.Array | None]:
        """For dropout inside the sublayer of this name, and for dropout of its output."""
        if self.seeds is None:
            return None, None
        name = str(sublayer)
        site = _DROPOUT_SITES.get(name, zlib.crc32(name.encode()) >> 2)
        return fold_in(fold_in(self.seeds, site), 0), fold_in(self.seeds, site + 1)
