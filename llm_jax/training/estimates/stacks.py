"""What one row costs in each stack of layers, in both passes, with the weights that a recipe trains."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import flax.linen as nn

from llm_jax.layers.sublayer import Cost
from llm_jax.models.build import build
from llm_jax.models.costs import LayerCosts, layer_costs
from llm_jax.models.freezing.adapters import KERNEL, is_adapter
from llm_jax.models.freezing.names import Path
from llm_jax.models.freezing.partition import Partition
from llm_jax.models.outline import outline
from llm_jax.ops.attention import Kernel
from llm_jax.training.recipes.recipe import Recipe

EMBEDDING, OUTPUT = ("embedding", "table"), ("output", "table")


class StackCost(NamedTuple):
    name: str
    length: int
    kinds: LayerCosts
    has_backward: bool  # whether it, or anything that it reads, is trained
    frozen_multiply_adds: int  # those of the forward pass whose matrices take no gradient
    adapted_widths: int  # of the inputs and outputs of all the matrices that have an adapter
    kept_inputs: float  # the share of its sublayers whose input a matrix's gradient needs

    @property
    def layers(self) -> int:
        return sum(count for _, count in self.kinds)

    @property
    def sublayers(self) -> int:
        return self.total(lambda _: 1)

    @property
    def multiply_adds(self) -> int:
        """In both passes, without remat. The backward one has a product for each operand that takes a gradient."""
        forward = self.total(lambda cost: cost.multiply_adds)
        return 3 * forward - self.frozen_multiply_adds if self.has_backward else forward

    def total(self, of: Callable[[Cost], int]) -> int:
        """Over all its sublayers."""
        return sum(count * of(cost) for layer, count in self.kinds for cost in layer)


def stack_costs(
    recipe: Recipe, itemsize: int = 2, kernels: Mapping[str, Kernel] | None = None, platform: str = "cpu"
) -> tuple[StackCost, ...]:
    """The decoder comes last."""
    module, partition, (length, input_length) = build(recipe.model), recipe.partition, recipe.lengths
    stacks, has_backward = [], EMBEDDING in partition.trained
    for name, kinds in layer_costs(recipe.model, length, input_length, itemsize, kernels, platform).items():
        has_backward |= any(path[0] == name and path[1] != "final_norm" for path in partition.trained)
        stack = StackCost(name, input_length if name == "encoder" else length, kinds, has_backward, 0, 0, 1)
        if recipe.freezes:
            groups = [kind.group for kind in getattr(module.architecture, name).kinds]
            paths = [[(name, group, *path) for path in outline(module).sublayers[name][group]] for group in groups]
            stack = _as_trained(stack, paths, partition, itemsize)
        stacks.append(stack)
        has_backward |= any(path[0] == name for path in partition.trained)
    return tuple(stacks)


def trains_output(recipe: Recipe) -> bool:
    return (EMBEDDING if recipe.model.tie_embeddings else OUTPUT) in recipe.partition.trained


def training_flops(recipe: Recipe) -> int:
    """As `models.costs.training_flops`, with the adapters and without the gradients that are not taken."""
    in_output = recipe.lengths[0] * recipe.model.vocab_size * recipe.model.d_model
    in_layers = sum(stack.multiply_adds for stack in stack_costs(recipe))
    return 2 * (in_layers + (3 if trains_output(recipe) else 2) * in_output)


class _Matrices(NamedTuple):
    """One sublayer's. One that is trained in some layers counts as trained in all."""

    frozen_share: float  # of their elements
    keeps_input: bool
    unkept_width: int  # of the input of the last one, if no gradient needs that
    adapter_elements: int
    adapted_widths: int  # of the inputs and outputs of those that have an adapter


def _as_trained(stack: StackCost, paths: list[list[Path]], partition: Partition, itemsize: int) -> StackCost:
    """`paths` are those of the sublayers of each kind of layer."""
    kinds, frozen_multiply_adds, adapted_widths, kept_inputs = [], 0, 0, 0
    for (layer, count), sublayers in zip(stack.kinds, paths, strict=True):
        costs = []
        for cost, path in zip(layer, sublayers, strict=True):
            matrices = _matrices(path, partition)
            frozen_multiply_adds += count * round(matrices.frozen_share * (cost.multiply_adds - cost.in_attention))
            adapted_widths += count * matrices.adapted_widths
            kept_inputs += count * matrices.keeps_input
            costs.append(_with_matrices(cost, matrices, stack.length, itemsize))
        kinds.append((tuple(costs), count))
    return stack._replace(
        kinds=tuple(kinds),
        frozen_multiply_adds=frozen_multiply_adds,
        adapted_widths=adapted_widths,
        kept_inputs=kept_inputs / max(stack.sublayers, 1),
    )


def _matrices(sublayer: Path, partition: Partition) -> _Matrices:
    below = {path: leaf for path, leaf in partition.leaves.items() if path[: len(sublayer)] == sublayer}
    kernels = {path: leaf for path, leaf in below.items() if path[-1] == KERNEL and not is_adapter(path)}
    frozen = {path: leaf for path, leaf in kernels.items() if path not in partition.trained}
    untouched = [leaf for path, leaf in frozen.items() if path not in partition.adapted]
    return _Matrices(
        frozen_share=sum(map(_in_a_layer, frozen.values())) / max(sum(map(_in_a_layer, kernels.values())), 1),
        keeps_input=sum(map(_reads_the_stream, untouched)) < sum(map(_reads_the_stream, kernels.values())),
        unkept_width=sum(leaf.value.shape[-2] for leaf in untouched if not _reads_the_stream(leaf)),
        adapter_elements=sum(_in_a_layer(leaf) for path, leaf in below.items() if is_adapter(path)),
        adapted_widths=sum(sum(leaf.value.shape[-2:]) for path, leaf in kernels.items() if path in partition.adapted),
    )


def _in_a_layer(leaf: nn.Partitioned) -> int:
    return math.prod(leaf.value.shape[1:])


def _reads_the_stream(kernel: nn.Partitioned) -> bool:
    return kernel.names[-1] != "embed"


def _with_matrices(cost: Cost, matrices: _Matrices, length: int, itemsize: int) -> Cost:
    kept = max(cost.kept_bytes["none"] - length * matrices.unkept_width * itemsize, cost.kept_bytes["projections"])
    multiply_adds = cost.multiply_adds + length * matrices.adapter_elements
    return cost._replace(multiply_adds=multiply_adds, kept_bytes={**cost.kept_bytes, "none": kept})
