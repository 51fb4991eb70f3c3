"""What frozen weights spare a step, and what adapters add to it."""

import math
from typing import NamedTuple

import flax.linen as nn

from llm_jax.layers.stack.pattern import is_stacked
from llm_jax.models.architecture import architecture_of
from llm_jax.models.freezing.adapters import KERNEL, adapter_paths, is_adapter
from llm_jax.models.freezing.names import Path
from llm_jax.models.freezing.partition import Partition
from llm_jax.training.estimates.stacks import StackCost, stack_costs
from llm_jax.training.recipes.recipe import Recipe

EMBEDDING, OUTPUT = ("embedding", "table"), ("output", "table")


def trains_output(recipe: Recipe) -> bool:
    return (EMBEDDING if recipe.model.tie_embeddings else OUTPUT) in recipe.partition.trained


def training_flops(recipe: Recipe) -> int:
    """As `models.costs.training_flops`, with the adapters and without the gradients that are not needed."""
    stacks = as_trained(stack_costs(recipe), recipe, itemsize=2, scanned=False)
    in_output = recipe.lengths[0] * recipe.model.vocab_size * recipe.model.d_model
    return 2 * (sum(stack.multiply_adds for stack in stacks) + (3 if trains_output(recipe) else 2) * in_output)


def as_trained(stacks: tuple[StackCost, ...], recipe: Recipe, itemsize: int, scanned: bool) -> tuple[StackCost, ...]:
    """A scan treats all its layers alike: it takes a parameter's gradient in each, if it is trained in any."""
    if not recipe.freezes:
        return stacks
    model, partition, found = recipe.model, recipe.partition, []
    reads_trained = EMBEDDING in partition.trained
    for stack in stacks:
        lowest = 0 if reads_trained else _lowest_trained_layer(stack, recipe)
        backward = 1 - lowest / stack.layers
        if scanned:
            backward = math.ceil(backward)
        # Cross-attention passes no gradient back to an encoder of which nothing is trained.
        to_encoder = (
            0 if reads_trained else 2 * stack.encoded_keys * model.num_kv_heads * model.head_dim * model.d_model
        )
        reached = stack._replace(backward=backward, spared_multiply_adds=round(backward * to_encoder))
        found.append(_with_its_matrices(reached, partition, itemsize, scanned))
        reads_trained |= any(path[0] == stack.name for path in partition.trained)
    return tuple(found)


def _lowest_trained_layer(stack: StackCost, recipe: Recipe) -> int:
    """The number of layers, if none is."""
    groups, lowest = getattr(architecture_of(recipe.model), stack.name).groups(), stack.layers
    for path, places in recipe.partition.trained.items():
        if path[0] != stack.name or path[1] == "final_norm":
            continue
        first_place = places[0] if places else 0
        lowest = min(lowest, groups[path[1]][first_place] if is_stacked(path) else 0)  # Positions come before all.
    return lowest


class _Matrix(NamedTuple):
    """The two shares are of the layers that the backward pass goes through."""

    kernel: nn.Partitioned
    trained: float
    adapted: float
    adapter_elements: int

    @property
    def elements(self) -> int:
        return math.prod(self.kernel.value.shape[1:])

    @property
    def reads_the_stream(self) -> bool:
        return self.kernel.names[-1] != "embed"

    @property
    def keeps_input(self) -> float:
        return min(1, self.trained + self.adapted)


def _matrices(sublayer: Path, partition: Partition, backward: float, scanned: bool) -> list[_Matrix]:
    def share(path: Path) -> float:
        if path not in partition.trained:
            return 0
        places = partition.trained[path]
        if places is None or scanned:
            return 1
        return min(1, len(places) / (backward * partition.leaves[path].value.shape[0]))

    matrices = []
    for path, leaf in partition.leaves.items():
        if path[: len(sublayer)] == sublayer and path[-1] == KERNEL and not is_adapter(path):
            a, b = adapter_paths(path)
            elements = sum(math.prod(partition.leaves[each].value.shape[1:]) for each in (a, b) if share(a))
            matrices.append(_Matrix(leaf, share(path), share(a), elements))
    return matrices


def _with_its_matrices(stack: StackCost, partition: Partition, itemsize: int, scanned: bool) -> StackCost:
    kinds = []
    frozen_multiply_adds = adapted_widths = kept_inputs = trained_experts = 0.0
    for (layer, count), paths in zip(stack.kinds, stack.paths, strict=True):
        costs = []
        for cost, path in zip(layer, paths, strict=True):
            matrices = _matrices(path, partition, stack.backward, scanned)
            readers = [each for each in matrices if each.reads_the_stream]
            writers = [each for each in matrices if not each.reads_the_stream]
            frozen = sum((1 - each.trained) * each.elements for each in matrices)
            frozen_share = frozen / max(sum(each.elements for each in matrices), 1)
            frozen_multiply_adds += count * frozen_share * (cost.multiply_adds - cost.in_attention)
            adapted_widths += count * sum(each.adapted * sum(each.kernel.value.shape[-2:]) for each in matrices)
            kept_inputs += count * max((each.keeps_input for each in readers), default=1)
            trained_experts += count * (1 - frozen_share) if cost.routed else 0

            in_adapters = round(stack.length * sum(each.adapted * each.adapter_elements for each in matrices))
            unkept_width = round(sum((1 - each.keeps_input) * each.kernel.value.shape[-2] for each in writers))
            kept = max(cost.kept_bytes["none"] - stack.length * unkept_width * itemsize, cost.kept_bytes["projections"])
            kept_bytes = {**cost.kept_bytes, "none": kept}
            costs.append(cost._replace(multiply_adds=cost.multiply_adds + in_adapters, kept_bytes=kept_bytes))
        kinds.append((tuple(costs), count))
    return stack._replace(
        kinds=tuple(kinds),
        spared_multiply_adds=stack.spared_multiply_adds + round(stack.backward * frozen_multiply_adds),
        adapted_widths=round(stack.backward * adapted_widths),
        kept_inputs=kept_inputs / max(stack.sublayers, 1),
        trained_experts=trained_experts / max(stack.sparse_layers, 1),
    )
