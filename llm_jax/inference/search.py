"""Greedy choice, sampling and beam search. They see a model only as a function from tokens to logits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from llm_jax.inference.options import Options

# The last tokens [B] and a cache, whose arrays have a leading axis of B or none, to logits [B, V] and the next cache.
Step = Callable[[jax.Array, Any], tuple[jax.Array, Any]]


class Rules(NamedTuple):
    limits: jax.Array | np.ndarray  # [B]: the most tokens for each prompt; 0 for a row that only fills the batch
    stops: jax.Array | np.ndarray  # [V]: true for the tokens that end a text
    banned: jax.Array | np.ndarray  # [V]


class Sampling(NamedTuple):
    seed: ArrayLike
    rows: ArrayLike  # [B]: each prompt's place in the whole call, so that its draws do not depend on the batching
    temperature: ArrayLike
    top_k: ArrayLike
    top_p: ArrayLike

    @classmethod
    def of(cls, options: Options, rows: list[int]) -> "Sampling":
        """Arrays, so that other values need no other program."""
        # Logits over a smaller temperature would overflow, and the choice is as good as greedy by then.
        temperature = max(options.temperature or 1, 1e-20)
        top_k = min(options.top_k or np.inf, 2**31)
        top_p = options.top_p or np.inf
        return cls(
            seed=np.uint32(options.seed),
            rows=np.array(rows, np.uint32),
            temperature=np.float32(temperature),
            top_k=np.float32(top_k),
            top_p=np.float32(top_p),
        )


class Texts(NamedTuple):
    tokens: jax.Array  # [B, N]
    lengths: jax.Array  # [B], a stop token included


class _SampleState(NamedTuple):
    position: jax.Array  # of the next token
    last_tokens: jax.Array  # [B]
    cache: Any
    done: jax.Array  # [B]
    texts: Texts


class _BeamState(NamedTuple):
    position: jax.Array  # of the next token
    last_tokens: jax.Array  # [B * beams]
    cache: Any
    done: jax.Array  # [B]
    texts: Texts  # each prompt's best finished text
    best_score: jax.Array  # [B]: that text's
    live_tokens: jax.Array  # [B, beams, N]: the texts that go on
    live_log_probs: jax.Array  # [B, beams]


def _decode(step: Step, advance: Callable[[Any, jax.Array], Any], state: Any, logits: jax.Array | None) -> Texts:
    """`logits` are those after the prompt. Without them, the first step reads token 0, as T5's decoder does."""

    def unfinished(state: Any) -> jax.Array:
        return ~state.done.all()

    def body(state: Any) -> Any:
        logits, cache = step(state.last_tokens, state.cache)
        return advance(state._replace(cache=cache), logits)

    if logits is not None:
        state = advance(state, logits)
    return jax.lax.while_loop(unfinished, body, state).texts


def _empty_texts(batch: int, capacity: int) -> Texts:
    return Texts(jnp.zeros((batch, capacity), jnp.int32), jnp.zeros(batch, jnp.int32))


def sample(
    step: Step, cache: Any, logits: jax.Array | None, rules: Rules, capacity: int, sampling: Sampling | None
) -> Texts:
    """Greedy without `sampling`. Ends when every row has stopped."""

    def advance(state: _SampleState, logits: jax.Array) -> _SampleState:
        token = choose(logits, rules.banned, sampling, state.position)
        tokens = state.texts.tokens.at[:, state.position].set(token)
        running = ~state.done
        lengths = state.texts.lengths + running.astype(jnp.int32)
        done = state.done | rules.stops[token] | (lengths >= rules.limits)
        return _SampleState(state.position + 1, token, state.cache, done, Texts(tokens, lengths))

    batch = len(rules.limits)
    texts = _empty_texts(batch, capacity)
    state = _SampleState(
        position=jnp.int32(0),
        last_tokens=jnp.zeros(batch, jnp.int32),
        cache=cache,
        done=rules.limits == 0,
        texts=texts,
    )
    return _decode(step, advance, state, logits)


def choose(
    logits: jax.Array, banned: jax.Array | np.ndarray, sampling: Sampling | None, position: jax.Array
) -> jax.Array:
    """Each row's next token: the likeliest, or a sample."""
    logits = jnp.where(banned, -jnp.inf, logits)
    return logits.argmax(-1) if sampling is None else _sample_token(logits, sampling, position)


def _sample_token(logits: jax.Array, sampling: Sampling, position: jax.Array) -> jax.Array:
    row_max = logits.max(-1, keepdims=True)
    logits = (logits - row_max) / sampling.temperature
    logits = keep_likeliest(logits, jnp.ones_like(logits), sampling.top_k)
    logits = keep_likeliest(logits, jax.nn.softmax(logits), sampling.top_p)
    key = jax.random.fold_in(jax.random.key(sampling.seed), position)

    def sample_row(row: ArrayLike, row_logits: jax.Array) -> jax.Array:
        return jax.random.categorical(jax.random.fold_in(key, row), row_logits)

    return jax.vmap(sample_row)(sampling.rows, logits)


def keep_likeliest(logits: jax.Array, weights: jax.Array, total: ArrayLike) -> jax.Array:
    """Keeps the fewest of the highest `logits` whose `weights` reach `total`, and their ties. No logit may exceed 0.

    With weights of 1 this is top-k, and with probabilities it is top-p. Floats of one sign are ordered as their bits
    are, so a binary search on the bits finds the threshold. That spares a sort.
    """
    magnitude = jax.lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def try_to_clear_bit(bit: jax.Array, threshold: jax.Array) -> jax.Array:
        lower = threshold - (1 << (30 - bit))
        kept_weight = jnp.where(magnitude <= lower, weights, 0).sum(-1, keepdims=True)
        return jnp.where(kept_weight >= total, lower, threshold)

    all_bits_set = jnp.full((len(logits), 1), 2**31 - 1, jnp.int32)
    threshold = jax.lax.fori_loop(0, 31, try_to_clear_bit, all_bits_set)
    return jnp.where(magnitude <= threshold, logits, -jnp.inf)


def _gather_rows(tree: Any, rows: jax.Array) -> Any:
    def gather(array: jax.Array) -> jax.Array:
        if array.ndim == 0:
            return array
        return array.at[rows].get(mode="promise_in_bounds")

    return jax.tree.map(gather, tree)


def beam_search(
    step: Step, cache: Any, logits: jax.Array | None, rules: Rules, capacity: int, beams: int, alpha: jax.Array
) -> Texts:
    """Each prompt's text of the highest log-probability / ((5 + length) / 6) ** alpha (Wu et al. 2016, as in T5).

    `cache` and `logits` have a row for each prompt; `step` gets `beams` consecutive rows for each.
    """
    batch = len(rules.limits)
    prompts = jnp.arange(batch)

    def length_penalty(length: jax.Array | np.ndarray) -> jax.Array:
        return jnp.power((5 + length) / 6, alpha)

    def advance(state: _BeamState, logits: jax.Array) -> _BeamState:
        length = state.position + 1
        vocab_size = logits.shape[-1]

        # Take twice as many candidates as beams, so that enough go on even if every beam could stop here.
        token_log_probs = jnp.where(rules.banned, -jnp.inf, jax.nn.log_softmax(logits)).reshape(batch, beams, -1)
        all_log_probs = (state.live_log_probs[..., None] + token_log_probs).reshape(batch, -1)
        log_probs, candidates = jax.lax.top_k(all_log_probs, 2 * beams)
        parent, token = jnp.divmod(candidates, vocab_size)
        tokens = state.live_tokens[prompts[:, None], parent]
        tokens = tokens.at[:, :, state.position].set(token)
        finished = rules.stops[token] | (length >= rules.limits)[:, None]

        # A candidate that ends here may be the best finished text so far.
        scores = jnp.where(finished & ~state.done[:, None], log_probs / length_penalty(length), -jnp.inf)
        improved = scores.max(-1) > state.best_score
        best_tokens = jnp.where(improved[:, None], tokens[prompts, scores.argmax(-1)], state.texts.tokens)
        best_lengths = jnp.where(improved, length, state.texts.lengths)
        best_score = jnp.where(improved, scores.max(-1), state.best_score)

        # The likeliest of the other candidates go on.
        live_log_probs, live = jax.lax.top_k(jnp.where(finished, -jnp.inf, log_probs), beams)
        live_parent = parent[prompts[:, None], live]
        last_tokens = token[prompts[:, None], live]
        live_tokens = tokens[prompts[:, None], live]

        # A text only loses probability as it grows, so at best it keeps what it has up to the largest penalty.
        can_improve = live_log_probs[:, 0] / length_penalty(rules.limits) > best_score
        done = state.done | ~can_improve
        parent_rows = (prompts[:, None] * beams + live_parent).reshape(-1)
        cache = _gather_rows(state.cache, parent_rows)
        return _BeamState(
            position=length,
            last_tokens=last_tokens.reshape(-1),
            cache=cache,
            done=done,
            texts=Texts(best_tokens, best_lengths),
            best_score=best_score,
            live_tokens=live_tokens,
            live_log_probs=live_log_probs,
        )

    cache, logits = _gather_rows((cache, logits), jnp.repeat(prompts, beams))
    state = _BeamState(
        position=jnp.int32(0),
        last_tokens=jnp.zeros(batch * beams, jnp.int32),
        cache=cache,
        done=rules.limits == 0,
        texts=_empty_texts(batch, capacity),
        best_score=jnp.full(batch, -jnp.inf, jnp.float32),
        live_tokens=jnp.zeros((batch, beams, capacity), jnp.int32),
        # Only one beam is live at first, or all of them would find the same texts.
        live_log_probs=jnp.full((batch, beams), -jnp.inf, jnp.float32).at[:, 0].set(0),
    )
    return _decode(step, advance, state, logits)
