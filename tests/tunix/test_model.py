"""Each family of tunix, against passes of the bare module over one row at a time."""

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax
from tunix.models.qwen3.model import RematConfig

import jfsm
from jfsm.tunix import Rollout, as_model
from tests.tunix import toys


def raw_logprobs(module, output):
    rows = zip(output.left_padded_prompt_tokens, output.tokens, strict=True)
    each = [
        log_softmax(toys.raw_logits(module, *row), axis=1)[np.arange(len(row[1])), row[1]] for row in rows
    ]
    return toys.padded(each, 4, filler=0)


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_groups_of_ragged_prompts_have_the_log_probabilities_of_the_bare_module(family):
    """In the first three families, the samples lie side by side. The rows are longer than any window."""
    module, config = (
        toys.tiny(family),
        toys.config(temperature=1.0, max_tokens_to_generate=4, max_prompt_length=24),
    )
    rollout = Rollout(rollout_actor=module, tokenizer=toys.TOKENIZER, rollout_config=config, heal=False)
    prompts = [list(range(20, 40))] * 6 + [[50, 60, 70]] * 6
    output = rollout.generate(None, config, prompt_token_ids=prompts)
    assert len({ids.tobytes() for ids in output.tokens[:6]}) > 3
    expected = raw_logprobs(module, output)
    np.testing.assert_allclose(toys.padded(output.logprobs, 4, filler=0), expected, atol=2e-4)
    again = rollout.get_per_token_logps(output.left_padded_prompt_tokens, toys.padded(output.tokens, 4))
    np.testing.assert_allclose(again, expected, atol=2e-4)


def test_a_prompt_of_several_chunks_on_a_tied_head_and_layers_with_remat():
    module = toys.tiny("qwen3", use_tied_embedding=True, remat_config=RematConfig.DECODER, num_layers=2)
    params, prompt = as_model(module, toys.TOKENIZER), np.random.default_rng(0).integers(3, 200, 100)
    generation = jfsm.generate(params, None, [prompt, prompt[:9]], max_tokens=4, heal=False)[0]
    logits = toys.raw_logits(module, prompt, np.asarray(generation.tokens), width=104)
    np.testing.assert_array_equal(generation.tokens, logits.argmax(axis=1))
    np.testing.assert_allclose(generation.logprobs, log_softmax(logits, axis=1).max(axis=1), atol=1e-4)


def test_the_adapter_is_consistent():
    jfsm.check_model(as_model(toys.tiny(), toys.TOKENIZER))


def test_the_adapter_keeps_the_weights_that_it_was_given():
    module = toys.tiny()
    params = as_model(module, toys.TOKENIZER)
    before = jax.tree.leaves(params)
    nnx.update(module, nnx.state(toys.tiny(seed=1)))
    assert all(old is now for old, now in zip(before, jax.tree.leaves(params), strict=True))


def test_another_module_is_refused():
    with pytest.raises(jfsm.UnsupportedError, match="compute_final_logits"):
        as_model(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), toys.TOKENIZER)
