"""Decoding equals one pass over the whole text, also where an expert fills up on the way."""

import functools

import jax
import numpy as np
import pytest

from tests.experts.meshes import mesh_with
from tests.inference.test_language_model import ROWS, plain_log_probs
from tests.tiny_models import tiny_config, tiny_model

CROWDED = {"num_layers": 1, "num_experts": 4, "expert_capacity": 6}


def test_an_expert_fills_up_with_the_cache_as_it_does_without():
    config, tokens = tiny_config("llama", **CROWDED), np.array(ROWS[:1])
    model = tiny_model(config)

    @jax.jit
    def stepwise_and_whole(params):
        bind = functools.partial(model.module.bind, {"params": params})

        def step(cache, token):
            hidden, cache = bind().extend(token[None, None], cache)
            return cache, hidden[0, 0]

        stepwise = jax.lax.scan(step, model.module.empty_cache(*tokens.shape), tokens[0])[1]
        return stepwise, *model.module.apply({"params": params}, tokens, mutable="intermediates")

    stepwise, whole, sown = stepwise_and_whole(model.params)
    (choices,) = sown["intermediates"]["decoder"]["layers"]["feed_forward"]["router"]["choices"]
    assert (choices == config.num_experts).sum() >= 14 * 2 - 4 * 6
    np.testing.assert_allclose(stepwise, whole[0], atol=1e-4)


@pytest.mark.slow
def test_a_rows_text_depends_on_neither_other_rows_nor_padding_nor_a_shared_prefix_nor_the_mesh():
    config, prefix = tiny_config("llama", **CROWDED), ROWS[2]
    alone, spread = tiny_model(config), tiny_model(config, mesh_with(expert=2, sequence=2, tensor=2))
    spread.stop_ids = ()
    allowed = [token for token in range(alone.tokenizer.vocab_size) if token != alone.tokenizer.pad_id]
    for row, text in zip(ROWS, spread.generate_ids(ROWS, prefix=prefix, max_new_tokens=12), strict=True):
        log_probs = plain_log_probs(alone, prefix + row, text)
        assert text == [allowed[best] for best in log_probs[:, allowed].argmax(-1)]
