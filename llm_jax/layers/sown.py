"""What a block may sow under "losses" and "metrics" beside a plain mean, where microbatches must not change it."""

from typing import NamedTuple

import jax


class ByRow(NamedTuple):
    """A loss for each row. A row counts by its targets, as it does in the cross-entropy."""

    values: jax.Array  # [B]


class Ratio(NamedTuple):
    """A metric whose two parts are summed over the microbatches before they are divided."""

    total: jax.Array  # a number or a vector
    out_of: jax.Array
