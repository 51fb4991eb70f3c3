"""What one row costs in each stack of layers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from llm_jax.layers.attention import Attention, CrossAttention
from llm_jax.layers.sublayer import Cost
from llm_jax.models.build import build
from llm_jax.models.costs import LayerCosts, layer_costs
from llm_jax.models.freezing.names import Path
from llm_jax.models.outline import outline
from llm_jax.ops.attention import Kernel
from llm_jax.training.recipes.recipe import Recipe


class StackCost(NamedTuple):
    name: str
    length: int
    kinds: LayerCosts
    paths: tuple[tuple[Path, ...], ...]  # of each kind's sublayers, in the parameter tree
    attentions: int  # in all its layers
    keys: int  # of a row, summed over those
    encoded_keys: int  # those of them that come from the encoder
    sparse_layers: int
    # The rest is for recipes that freeze weights.
    backward: float = 1  # the share of its layers that the backward pass goes through
    spared_multiply_adds: int = 0  # in those layers, for operands that take no gradient
    kept_inputs: float = 1  # the share of those layers' sublayers whose input a matrix's gradient needs
    adapted_widths: int = 0  # of the inputs and outputs of all the matrices that have an adapter
    trained_experts: float = 1  # the share of the experts' matrices, in those layers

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
        return forward + round(2 * self.backward * forward) - self.spared_multiply_adds

    def total(self, of: Callable[[Cost], int]) -> int:
        """Over all its sublayers."""
        return sum(count * of(cost) for layer, count in self.kinds for cost in layer)


def stack_costs(
    recipe: Recipe, itemsize: int = 2, kernels: Mapping[str, Kernel] | None = None, platform: str = "cpu"
) -> tuple[StackCost, ...]:
    """If every weight is trained. The decoder comes last."""
    module, (length, input_length) = build(recipe.model), recipe.lengths
    stacks = []
    for name, kinds in layer_costs(recipe.model, length, input_length, itemsize, kernels, platform).items():
        pattern, groups = getattr(module.architecture, name), outline(module).sublayers[name]
        own_length = input_length if name == "encoder" else length
        paths = tuple(tuple((name, kind.group, *path) for path in groups[kind.group]) for kind in pattern.kinds)
        sublayers = [each for layer in range(pattern.num_layers) for each in groups[pattern.kind(layer).group].values()]
        own = sum(isinstance(sublayer, Attention) for sublayer in sublayers)
        cross = sum(isinstance(sublayer, CrossAttention) for sublayer in sublayers)
        keys = own * own_length + cross * input_length
        sparse_layers = sum(count for layer, count in kinds for cost in layer if cost.routed)
        stacks.append(StackCost(name, own_length, kinds, paths, own + cross, keys, cross * input_length, sparse_layers))
    return tuple(stacks)
