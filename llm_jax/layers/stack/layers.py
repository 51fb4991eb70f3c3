"""Runs a stack's blocks.

Flax's own `nn.scan` cannot unroll over stacked parameters, nor take several blocks in turn. So each layer gets a scope
of its own here, with its part of every collection, every random stream, and its place in the module tree.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import DenyList, Scope, unfreeze
from flax.core.scope import subtract_filters, union_filters

from llm_jax.errors import UserError
from llm_jax.layers.attention import CROSS_KV, KV_CACHE
from llm_jax.layers.block import Block
from llm_jax.layers.config import LayerConfig
from llm_jax.layers.context import Context
from llm_jax.layers.stack.cache import Cache, Memory
from llm_jax.layers.stack.pattern import LAYERS, LayerKind, Pattern
from llm_jax.layers.stack.variables import (
    Variables,
    every_turn,
    group_variables,
    is_unstacked,
    layer_variables,
    one_layer,
    put_layer_variables,
    unstack,
)
from llm_jax.ops.dropout import fold_in
from llm_jax.ops.recompute import rematerialized
from llm_jax.sharding.axes import constrain, is_annotated, partition_spec

BLOCK_OUTPUT = "block_output"

# From a layer's variables, its input and its index, to its output and the variables that it changed.
LayerFunction = Callable[[Variables, jax.Array, Any], tuple[jax.Array, Variables]]


class Layers:
    """The layers of `stack`, for one call of it. `rows` are the rows' indices in the whole batch, if it is a part."""

    def __init__(
        self, stack: nn.Module, config: LayerConfig, pattern: Pattern, context: Context, rows: jax.Array | None
    ) -> None:
        assert stack.scope is not None
        self._stack, self._scope = stack, stack.scope
        self._config, self._pattern, self._context, self._rows = config, pattern, context, rows

    def initialize(self, x: jax.Array) -> None:
        """Draws the parameters of all the layers of a group at once."""
        keys = jax.random.split(self._stack.make_rng("params"), self._pattern.num_layers)

        def draw(kind: LayerKind, key: jax.Array) -> Any:
            block = self._bind(kind, {}, {"params": key}, DenyList("intermediates"))
            block(x, self._context)
            return jax.tree.map(_annotated, block.variables.get("params", {}), is_leaf=is_annotated)

        for group, members in self._pattern.groups().items():
            stacked = jax.vmap(functools.partial(draw, self._pattern.kind(members[0])))(keys[jnp.array(members)])
            self._stack.put_variable("params", group, nn.meta.add_axis(stacked, 0, {nn.PARTITION_NAME: LAYERS}))

    def run(self, x: jax.Array, cache: Cache | None, memory: Memory | None) -> tuple[jax.Array, tuple[Any, ...]]:
        """Also gives each layer's part of the cache, with x's keys and values written."""
        pattern = self._pattern
        groups = {group: group_variables(self._stack, group) for group in pattern.groups()}
        scan = self._context.execution.scan and cache is None and not any(map(is_unstacked, groups.values()))
        rngs = self._rngs()
        functions = {kind: self._layer_function(kind, rngs, scan) for kind in pattern.kinds}
        if scan:
            x, changed = self._scan(functions, groups, x)
        else:
            x, changed = self._unroll(functions, x, cache, memory)
        written = tuple(variables.pop(KV_CACHE, {}) for variables in changed)
        put_layer_variables(self._stack, pattern, changed)
        return x, written

    def _rngs(self) -> dict[str, jax.Array]:
        rngs = {stream: self._stack.make_rng(stream) for stream in self._scope.rngs}
        if self._rows is None:
            return rngs
        return {stream: jax.random.fold_in(key, self._rows[0]) for stream, key in rngs.items()}  # for each microbatch

    def _bind(self, kind: LayerKind, variables: Variables, rngs: dict[str, jax.Array], mutable: Any) -> Block:
        path = (*self._stack.path, kind.group)
        scope: Any = Scope(unfreeze(variables), rngs, mutable=mutable, path=path, flags=self._scope.flags)
        config = self._config if kind.sparse else self._config.model_copy(update={"num_experts": None})
        return kind.block(config, parent=scope, name="block")

    def _layer_function(self, kind: LayerKind, rngs: dict[str, jax.Array], scan: bool) -> LayerFunction:
        mutable = union_filters(subtract_filters(self._scope.mutable, ["params", CROSS_KV]), KV_CACHE)
        # `init` leaves the perturbations out: their shapes would tie its variables to the example's.
        perturbs = not self._stack.is_initializing()

        def layer(variables: Variables, x: jax.Array, index: Any) -> tuple[jax.Array, Variables]:
            context = self._context
            seeds = None if context.seeds is None else fold_in(context.seeds, index)
            context = context.replace(mask=context.mask.replace(window=kind.window), seeds=seeds, layer=index)
            layer_rngs = {stream: jax.random.fold_in(key, index) for stream, key in rngs.items()}
            block = self._bind(kind, variables, layer_rngs, mutable)
            x = constrain(x, "batch", "length", "residual")  # Or remat would keep it whole along `tensor`.
            y = block(x, context)
            _check_output(kind, x, y)
            y = y.astype(x.dtype)  # Flax's own layers give float32, the type of their parameters.
            block.sow("intermediates", BLOCK_OUTPUT, y)
            if perturbs:
                y = block.perturb(BLOCK_OUTPUT, y)
            assert block.scope is not None
            return y, unfreeze(dict(block.scope.mutable_variables()))

        # Traced once, however many layers there are.
        return jax.jit(rematerialized(layer, self._context.execution.remat, in_scan=scan))

    def _unroll(
        self, functions: dict[LayerKind, LayerFunction], x: jax.Array, cache: Cache | None, memory: Memory | None
    ) -> tuple[jax.Array, list[Variables]]:
        changed = []
        for index, variables in enumerate(layer_variables(self._stack, self._pattern)):
            if cache is not None:
                variables[KV_CACHE] = cache.layers[index]
            if memory is not None and memory.cross_kv:
                variables[CROSS_KV] = memory.cross_kv[index]
            x, layer_changed = functions[self._pattern.kind(index)](variables, x, index)
            changed.append(layer_changed)
        return x, changed

    def _scan(
        self, functions: dict[LayerKind, LayerFunction], groups: dict[str, Variables], x: jax.Array
    ) -> tuple[jax.Array, list[Variables]]:
        """Each turn runs one layer of each kind, so that every kind's block and mask stay static."""
        kinds, num_layers = self._pattern
        period = len(kinds)
        turns = num_layers // period
        groups = {group: _cast_kernels(variables, x.dtype) for group, variables in groups.items()}

        def turn(x: jax.Array, layers: list[tuple[Variables, Any]]) -> tuple[jax.Array, list[Variables]]:
            changed = []
            for kind, (variables, index) in zip(kinds, layers, strict=False):
                x, layer_changed = functions[kind](variables, x, index)
                changed.append(layer_changed)
            return x, changed

        # Divided ahead of the loop. Divided in it, the parts would be stacked again for the backward pass.
        in_loop = [every_turn(groups, self._pattern, first, turns) for first in range(period)]
        x, by_kind = jax.lax.scan(turn, x, in_loop)
        x, left_over = turn(x, [one_layer(groups, self._pattern, layer) for layer in range(turns * period, num_layers)])
        by_turn = zip(*(unstack(tree, turns) for tree in by_kind), strict=True)
        in_turns = [variables for each_turn in by_turn for variables in each_turn]
        return x, in_turns + left_over


def _annotated(leaf: Any) -> nn.Partitioned:
    """A parameter of one of Flax's own layers has no logical axes, and so lies whole on every device."""
    if not is_annotated(leaf):
        return nn.LogicallyPartitioned(leaf, (None,) * leaf.ndim)
    partition_spec(leaf.names)  # Refuses a name that the table lacks.
    return leaf


def _check_output(kind: LayerKind, x: jax.Array, y: Any) -> None:
    if getattr(y, "shape", None) != x.shape:
        found = jax.tree.map(jnp.shape, y)
        raise UserError(f"{kind.block.__name__} should return an array of its input's shape, {x.shape}, not {found}.")


def _cast_kernels(variables: Variables, dtype: Any) -> Variables:
    """XLA casts a scan's kernels ahead of the loop in any case. Done here, their gradients keep the small type too."""

    def cast(path: Any, leaf: jax.Array) -> jax.Array:
        return leaf.astype(dtype) if path[-1].key == "kernel" else leaf

    return variables | {"params": jax.tree.map_with_path(cast, variables.get("params", {}))}
