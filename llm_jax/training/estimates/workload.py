"""One device's share of a training step, in the sizes from which its memory and its time are estimated."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, get_args

import jax

from llm_jax.layers.sublayer import Cost
from llm_jax.ops.attention import Kernel
from llm_jax.ops.cross_entropy import chunk_count, has_bfloat16_logits
from llm_jax.ops.recompute import Remat
from llm_jax.sharding.axes import shards
from llm_jax.sharding.chips import Chip, chip_of
from llm_jax.sharding.mesh import ALL_NAMES, NAMES, MeshConfig
from llm_jax.training.estimates.frozen import EMBEDDING, as_trained, trains_output
from llm_jax.training.estimates.holdings import OPTIMIZER, REST, Holding, Inventory, Leaves, holding
from llm_jax.training.estimates.stacks import StackCost, stack_costs
from llm_jax.training.execution import best_kernels, compute_type, frozen_type, scans_layers
from llm_jax.training.recipes.recipe import Recipe


class Choice(NamedTuple):
    """What the planner chooses."""

    data: int
    fsdp: int
    tensor: int
    remat: Remat
    microbatches: int
    expert: int = 1
    sequence: int = 1

    @classmethod
    def on(cls, mesh: MeshConfig, remat: Remat, microbatches: int) -> Self:
        return cls(remat=remat, microbatches=microbatches, **mesh.shape)

    @property
    def shape(self) -> dict[str, int]:
        """Its mesh's, which takes far longer to make."""
        return {name: getattr(self, name) for name in ALL_NAMES if name in NAMES or getattr(self, name) > 1}

    @property
    def mesh(self) -> MeshConfig:
        return MeshConfig(**self.shape)


class Table(NamedTuple):
    """The embedding, or the output table."""

    trained: bool
    itemsize: int  # as it is held


@dataclasses.dataclass(frozen=True)
class Workload:
    """What no layout changes."""

    recipe: Recipe
    platform: str
    chip_bytes: float  # all of a chip's memory, of which JAX may take only a share
    itemsize: int  # of the compute type
    bfloat16_logits: bool
    kernels: Mapping[str, Kernel]  # by kind of attention
    # Both by whether the layers are scanned, which matters where only some are trained.
    stacks: Mapping[bool, tuple[StackCost, ...]]  # the decoder last
    inventories: Mapping[bool, Inventory]
    embedding: Table
    output: Table

    @classmethod
    def of(cls, recipe: Recipe, chip: Chip, kernels: Mapping[str, Kernel] | None = None) -> Self:
        with as_on(chip):
            kernels, dtype = kernels or best_kernels(recipe), compute_type(recipe)
            bfloat16_logits = has_bfloat16_logits(dtype)
            inventories = {scanned: Inventory.of(recipe, dtype.itemsize, scanned) for scanned in (False, True)}
            frozen_itemsize = frozen_type(recipe).itemsize
        stacks = stack_costs(recipe, dtype.itemsize, kernels, chip.platform)

        def table(trained: bool) -> Table:
            return Table(trained, 4 if trained else frozen_itemsize)

        listed = None if chip.is_pooled else chip_of(chip.device_kind)  # Devices at hand report only JAX's share.
        return cls(
            recipe=recipe,
            platform=chip.platform,
            chip_bytes=(listed or chip).capacity,
            itemsize=dtype.itemsize,
            bfloat16_logits=bfloat16_logits,
            kernels=kernels,
            stacks={scanned: as_trained(stacks, recipe, dtype.itemsize, scanned) for scanned in (False, True)},
            inventories=inventories,
            embedding=table(EMBEDDING in recipe.partition.trained),
            output=table(trains_output(recipe)),
        )


def as_on(chip: Chip) -> contextlib.AbstractContextManager[Any]:
    """Meanwhile types and kernels are chosen for that chip."""
    device = jax.sharding.AbstractDevice(chip.device_kind, None, chip.platform)
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


class Share:
    """Of one microbatch. Counts are of elements unless they say bytes."""

    def __init__(self, work: Workload, choice: Choice) -> None:
        self.work, self.choice, self.config = work, choice, work.recipe.model
        self.shape = choice.shape
        self.scanned = scans_layers(work.recipe, choice.remat, work.platform)
        self.stacks, self.inventory = work.stacks[self.scanned], work.inventories[self.scanned]
        self.state, self.trained = self.holding(self.inventory.held), self.holding(self.inventory.trained)
        self.differentiated = self.holding(self.inventory.differentiated)
        self.stack_names = tuple(stack.name for stack in self.stacks)
        self.rows = math.ceil(work.recipe.batch_size / (choice.microbatches * shards("batch", self.shape)))
        self.weight_shards = shards("embed", self.shape)  # the devices from which a matrix is gathered
        self.vocab = self.config.padded_vocab_size // choice.tensor
        self.table = self.vocab * self.config.d_model  # once it is gathered
        self._stack_bytes: dict[tuple[str, Remat], int] = {}  # A plan asks for each dozens of times.

    def holding(self, leaves: tuple[Leaves, ...]) -> Holding:
        return holding(leaves, tuple(self.shape.items()))

    def for_rows(self, for_a_row: int) -> int:
        """For the device's rows, of which `sequence` leaves it a part."""
        return self.rows * for_a_row // self.choice.sequence

    def tokens(self, stack: StackCost) -> int:
        return self.for_rows(stack.length)

    @functools.cached_property
    def gathered_matrices(self) -> int:
        return self.state.gathered(*self.stack_names)

    @functools.cached_property
    def copied_matrices(self) -> int:
        inventory = self.inventory
        copied = self.holding(inventory.copied).stored(*self.stack_names)
        if self.work.platform == "gpu" and self.scanned and self.weight_shards > 1:
            # A gather wants its side outermost, and XLA transposes whole stacks ahead of the loop to have it so.
            copied += self.holding(inventory.gathered_by_columns).stored(*self.stack_names)
        return copied

    @functools.cached_property
    def weight_bytes(self) -> int:
        return self.state.stored_bytes(*self.stack_names, REST)

    @functools.cached_property
    def trained_bytes(self) -> int:
        return self.trained.stored_bytes(*self.stack_names, REST)

    @property
    def optimizer_bytes(self) -> int:
        return self.state.stored_bytes(OPTIMIZER)

    @property
    def output_copy(self) -> int:
        """The bytes of the output table in the compute type and gathered, unless it is held so."""
        output = self.work.output
        is_as_held = not output.trained and output.itemsize == self.work.itemsize and self.weight_shards == 1
        return 0 if is_as_held else self.table * self.work.itemsize

    @property
    def norm_gathers(self) -> float:
        """How often a GPU gathers a norm's result along `tensor`. In a scan, remat spares one of every two."""
        if self.choice.remat == "none":
            return 1
        return 1.5 if self.scanned else 2

    @functools.cached_property
    def loss_chunks(self) -> int:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # These sizes are a device's already.
            length = math.ceil(self.stacks[-1].length / self.choice.sequence)
            return chunk_count(self.rows, length, self.vocab, self.work.bfloat16_logits)

    def layer_bytes(self, stack: StackCost, layer: Sequence[Cost], remat: Remat) -> int:
        """The activations of one layer that `remat` keeps for the backward pass."""
        stream = stack.length * self.config.d_model * self.work.itemsize
        in_sublayers = sum(cost.kept_bytes[remat] for cost in layer)
        if remat != "none":  # The layer's input too.
            return self.for_rows(in_sublayers + stream) // self.choice.tensor
        before_norms = len(layer) * stream
        after_norms = round(stack.kept_inputs * len(layer) * stream)  # gathered along `tensor`
        return self.for_rows((in_sublayers + before_norms) // self.choice.tensor + after_norms)

    def stack_bytes(self, stack: StackCost, remat: Remat) -> int:
        key = stack.name, remat
        if key not in self._stack_bytes:
            self._stack_bytes[key] = sum(count * self.layer_bytes(stack, layer, remat) for layer, count in stack.kinds)
        return self._stack_bytes[key]

    def kept_bytes(self, stack: StackCost) -> int:
        return round(stack.backward * self.stack_bytes(stack, self.choice.remat))

    def remade_bytes(self, stack: StackCost) -> int:
        """The activations that remat makes again."""
        return round(stack.backward * self.stack_bytes(stack, "none")) - self.kept_bytes(stack)


def shares_on(work: Workload, mesh: MeshConfig, held: Mapping[str, Any]) -> Iterator[Share]:
    """One for each choice on a mesh that agrees with `held`, which has some of a `Choice`'s fields."""
    rows = max(work.recipe.batch_size // shards("batch", mesh.shape), 1)
    divisors = {count for low in range(1, math.isqrt(rows) + 1) if rows % low == 0 for count in (low, rows // low)}
    for microbatches in sorted(divisors):
        for remat in get_args(Remat):
            choice = Choice.on(mesh, remat, microbatches)
            if all(getattr(choice, key) == value for key, value in held.items()):
                yield Share(work, choice)
