"""How a recipe's model is run on the current mesh: its types, its kernels, and whether its layers are scanned."""

from collections.abc import Mapping

import jax.numpy as jnp

from llm_jax.layers.config import Execution
from llm_jax.ops.attention import Kernel, candidates
from llm_jax.ops.attention.problem import Problem
from llm_jax.ops.recompute import Remat
from llm_jax.sharding.target import platform, settle_precision
from llm_jax.training.recipes.recipe import Recipe

MOST_UNROLLED_LAYERS = 48  # on a GPU, where each adds a few seconds of compiling


def execution_of(recipe: Recipe, kernels: Mapping[str, Kernel] | None = None) -> Execution:
    """`kernels` are by kind of attention. By default each is the best that applies, on trust."""
    return Execution(
        compute_type(recipe),
        recipe.remat,
        scans_layers(recipe, recipe.remat, platform()),
        recipe.attention,
        float8=recipe.precision == "float8",
        tuned=True,
        kernels=tuple((kernels or best_kernels(recipe)).items()),
        padded_rows=recipe.mixture.layout(recipe.row_spec) == "padded",
    )


def compute_type(recipe: Recipe) -> jnp.dtype:
    return jnp.dtype("bfloat16" if recipe.precision == "float8" else settle_precision(recipe.precision))


def frozen_type(recipe: Recipe) -> jnp.dtype:
    """That in which frozen matrices are held."""
    return compute_type(recipe) if recipe.frozen_precision == "auto" else jnp.dtype(recipe.frozen_precision)


def scans_layers(recipe: Recipe, remat: Remat, platform: str) -> bool:
    """Except on a TPU, a scan copies each layer's weights and activations in and out, for up to a quarter of a step."""
    if recipe.scan_layers is not None:
        return recipe.scan_layers
    model = recipe.model
    layers = model.num_layers + (model.num_encoder_layers if model.encoder_decoder else 0)
    # With full remat a scan has little to copy, and XLA's schedule for unrolled layers can take twice the memory.
    on_a_gpu = layers > MOST_UNROLLED_LAYERS or remat == "full"
    return {"cpu": remat != "none", "gpu": on_a_gpu, "tpu": True}[platform]


def best_kernels(recipe: Recipe) -> dict[str, Kernel]:
    return {kind: candidates(recipe.attention, problems[0])[0] for kind, problems in attention_problems(recipe).items()}


def attention_problems(recipe: Recipe) -> dict[str, list[Problem]]:
    """By kind of attention. A decoder has two if only some of its layers have a window."""
    model, (length, input_length) = recipe.model, recipe.lengths
    decoder = Problem(
        length,
        length,
        model.head_dim,
        compute_type(recipe),
        causal=True,
        rows=recipe.mixture.layout(recipe.row_spec),
        biased=model.positions == "relative",
        heads=model.num_heads,
        kv_heads=model.num_kv_heads,
        has_prefix=bool(model.prefix_lm),
    )
    problems = {"decoder": [decoder._replace(window=window) for window in dict.fromkeys(model.windows)]}
    if model.encoder_decoder:
        problems["encoder"] = [decoder._replace(queries=input_length, keys=input_length, causal=False)]
        problems["cross"] = [decoder._replace(keys=input_length, causal=False, biased=False)]
    return problems
