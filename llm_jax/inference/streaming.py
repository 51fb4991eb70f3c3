"""Writes one text a token at a time, for a reader who waits. The cache is kept from one prompt to the next."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from llm_jax.inference import search
from llm_jax.inference.batching import Padded, pad, power_of_two
from llm_jax.inference.cache_check import can_share_a_prefix
from llm_jax.inference.options import Options
from llm_jax.layers.stack.cache import Cache, Memory
from llm_jax.models.transformer import Params, Transformer
from llm_jax.sharding.axes import constrain, shards

# Each size of cache, and each width of a prompt that is read whole, compiles. So they are few.
PIECE = 64  # tokens of a prompt that are read at once
SMALLEST_CACHE = 2048
SMALLEST_WIDTH = 512


class Writer:
    """Gives the tokens that `generate_ids` gives, but for beam search."""

    def __init__(
        self,
        module: Transformer,
        params: Params,
        running: Callable[[], AbstractContextManager[None]],
        require_room: Callable[[int, int], None],
        stops: np.ndarray,
        banned: np.ndarray,
    ) -> None:
        self._module, self._params = module, params
        self._running, self._require_room = running, require_room
        self._stops, self._banned = stops, banned
        self._cache: Cache | None = None
        self._cached: list[int] = []
        with running():
            self._rows = shards("batch")  # Each device needs a row, so all get the same one.

    def write(self, prompt: Sequence[int], limit: int, options: Options, place: int = 0) -> Iterator[int]:
        """At most `limit` tokens, without the stop token. They are drawn as for a prompt at this `place` in a list."""
        sampling = search.Sampling.of(options, [place] * self._rows) if options.samples else None
        with self._running():
            logits, memory = self._read_prompt(list(prompt), limit)
        for position in range(limit):
            with self._running():
                token = int(np.asarray(_choose(logits, self._banned, sampling, position))[0])
            if self._stops[token]:
                return
            yield token
            if position + 1 < limit:
                with self._running():
                    logits = self._read([token], 1, memory)

    def _read_prompt(self, prompt: list[int], limit: int) -> tuple[jax.Array, Memory | None]:
        config = self._module.config
        whole_width = min(max(SMALLEST_WIDTH, power_of_two(len(prompt))), config.max_length)
        if config.encoder_decoder:
            self._start_cache(limit, [])
            memory = _encode(self._module, self._params, self._padded(prompt, whole_width))
            return self._read([0], 1, memory), memory
        if not can_share_a_prefix(config):
            self._start_cache(max(whole_width, len(prompt) + limit), [])
            return self._read(prompt, whole_width, is_prefix=bool(config.prefix_lm)), None
        self._start_cache(len(prompt) + limit, prompt[:-1])  # The last token is read again, for its logits.
        for start in range(len(self._cached), len(prompt), PIECE):
            logits = self._read(prompt[start : start + PIECE], PIECE)
        return logits, None

    def _start_cache(self, tokens: int, reusable: list[int]) -> None:
        """Makes room for so many tokens, and keeps those with which `reusable` begins."""
        longest = self._module.config.max_length
        capacity = min(max(SMALLEST_CACHE, power_of_two(tokens)), longest) + PIECE  # for the last piece's padding
        if self._cache is None or self._cache.segments.shape[1] < capacity:
            self._cache, self._cached = None, []
            self._require_room(capacity, self._rows)
            self._cache = _empty_cache(self._module, self._rows, capacity)
        kept = 0
        while kept < min(len(self._cached), len(reusable)) and self._cached[kept] == reusable[kept]:
            kept += 1
        del self._cached[kept:]

    def _read(self, tokens: list[int], width: int, memory: Memory | None = None, is_prefix: bool = False) -> jax.Array:
        cache, self._cache = self._cache, None  # It is donated, and so lost if the call is interrupted.
        padded, start = self._padded(tokens, width), len(self._cached)
        logits, longer = _extend(self._module, self._params, cache, start, padded, memory, is_prefix)
        self._cached += tokens
        self._cache = longer
        return logits

    def _padded(self, tokens: list[int], width: int) -> Padded:
        return pad([tokens] * self._rows, self._rows, width, left=False)


def _with_one_layout(cache: Cache) -> Cache:
    """Left to the compiler, a cache's layout would depend on which program made it, and each would compile again."""
    layers = jax.tree.map(lambda array: constrain(array, "batch", "kv_heads", "length", "head_dim"), cache.layers)
    segments, index = jax.lax.with_sharding_constraint((cache.segments, cache.index), PartitionSpec())
    return Cache(layers, segments, index)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _empty_cache(module: Transformer, rows: int, capacity: int) -> Cache:
    return _with_one_layout(module.empty_cache(rows, capacity))


@functools.partial(jax.jit, static_argnums=0)
def _encode(module: Transformer, params: Params, prompt: Padded) -> Memory:
    return module.bind({"params": params}).encode(*prompt)


@functools.partial(jax.jit, static_argnames=("module", "is_prefix"), donate_argnames="cache")
def _extend(
    module: Transformer, params: Params, cache: Cache, start: int, new: Padded, memory: Memory | None, is_prefix: bool
) -> tuple[jax.Array, Cache]:
    """The logits after the `new` tokens, which take the place of whatever the cache holds from `start` on."""
    model: Any = module.bind({"params": params})
    kept = jnp.arange(cache.segments.shape[1]) < start
    cache = Cache(cache.layers, cache.segments * kept, jnp.int32(start))
    if memory is None:
        hidden, cache = model.extend(new.tokens, cache, new.segments, new.segments if is_prefix else None)
    else:
        hidden, cache = model.extend(new.tokens, cache, memory)
    last = jax.lax.dynamic_slice_in_dim(hidden, new.segments[0].sum() - 1, 1, axis=1)
    logits = jax.lax.with_sharding_constraint(model.logits(last)[:, 0], PartitionSpec())
    return logits, _with_one_layout(cache)


_choose = jax.jit(search.choose)
