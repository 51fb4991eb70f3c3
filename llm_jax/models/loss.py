"""A model's loss on a batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from llm_jax.arguments import require
from llm_jax.errors import UserError
from llm_jax.layers.sown import Ratio
from llm_jax.models.config import ModelConfig
from llm_jax.models.sown import sown_losses, sown_metrics
from llm_jax.models.transformer import Params, Transformer
from llm_jax.ops.cross_entropy import Sums, cross_entropy, is_predicted, target_log_probs

Arrays = Mapping[str, Any]  # a batch: `targets`, `weights`, and the model's arguments by name


class LossSums(NamedTuple):
    """Over a batch's weighted targets."""

    total: jax.Array  # what is differentiated
    parts: dict[str, Any]  # by their names in the metrics: "loss", "token_accuracy" and what the blocks have sown


def loss(
    module: Transformer, params: Params, batch: Arrays, key: jax.Array | None = None, z_loss: float = 0.0
) -> jax.Array:
    """What `train` minimises: the mean cross-entropy, the z-loss and what the blocks sow. A `key` turns dropout on."""
    require("module", module, Transformer, "a module from llm_jax.build, or lm.module")
    require("params", params, Mapping, "nested dicts such as lm.params")
    check_batch(module.config, batch)
    sums = loss_sums(module, params, batch, key, z_loss)
    return sums.total / jnp.maximum(batch["weights"].sum(), 1)


def check_batch(config: ModelConfig, batch: Arrays) -> None:
    needed = ["tokens", "targets", "weights"]
    optional = ["segments", "positions"]
    if config.encoder_decoder:
        needed.append("inputs")
        optional.append("input_segments")
    if config.prefix_lm:
        needed.append("in_prefix")
    expected = f"a dict of {', '.join(needed)}, as llm_jax.open_data(recipe).batch(step) gives"
    require("batch", batch, Mapping, expected)
    if not set(needed) <= set(batch) <= {*needed, *optional}:
        raise UserError(f"batch should be {expected}. It has {', '.join(map(str, batch))}.")


def loss_sums(
    module: Transformer,
    params: Params,
    batch: Arrays,
    key: jax.Array | None,
    z_loss: float,
    rows: jax.Array | None = None,
) -> LossSums:
    """`rows` are the rows' indices in the whole batch, if this is a part of one."""
    # Flax takes a stream that is not given from "params", so a block can draw on one of any name.
    rngs = {} if key is None else {"dropout": key, "params": jax.random.fold_in(key, 1)}
    model = module.bind({"params": params}, rngs=rngs, mutable=["losses", "metrics"])
    hidden = model(**_arguments(batch), train=key is not None, rows=rows)
    with jax.named_scope("loss"):
        total, nats, predicted = _cross_entropy(model, hidden, batch, z_loss)
    losses, metrics = sown_losses(model, batch["weights"]), sown_metrics(model, batch["weights"])
    return LossSums(total + sum(losses.values()), {"loss": nats, "token_accuracy": predicted} | losses | metrics)


def means(sums: Mapping[str, jax.Array | Ratio], targets: jax.Array) -> dict[str, jax.Array]:
    """Of `LossSums.parts`, once they are summed over a batch that has so many targets."""
    return {
        name: part.total / jnp.maximum(part.out_of, 1) if isinstance(part, Ratio) else part / targets
        for name, part in sums.items()
    }


def summed_cross_entropy(module: Transformer, params: Params, batch: Arrays) -> jax.Array:
    """Without dropout, and not to be differentiated."""
    model = module.bind({"params": params})
    hidden = model(**_arguments(batch))
    log_probs, _ = target_log_probs(hidden, model.output_table(), batch["targets"], module.config.vocab_size)
    return -(log_probs * batch["weights"]).sum()


def _arguments(batch: Arrays) -> Arrays:
    return {name: array for name, array in batch.items() if name not in ("targets", "weights")}


def _cross_entropy(model: Transformer, hidden: jax.Array, batch: Arrays, z_loss: float) -> Sums:
    """With the z-loss and without it, and the number of targets that were predicted."""
    targets, weights = batch["targets"], batch["weights"]
    if model.execution.tuned:
        return cross_entropy(hidden, model.output_table(), targets, weights, model.config.vocab_size, z_loss)
    logits = model.logits(hidden)
    nats = (optax.softmax_cross_entropy_with_integer_labels(logits, targets) * weights).sum()
    log_z = jax.nn.logsumexp(logits, axis=-1)
    target_score = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    predicted = is_predicted(target_score, logits.max(-1), log_z, model.config.vocab_size)
    return nats + z_loss * (jnp.square(log_z) * weights).sum(), nats, (predicted * weights).sum()
