"""8-bit weights: how they are rounded, and that a model runs just the weights that they stand for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfsm
from jfsm.models import modules
from jfsm.models.checkpoints import tensors
from jfsm.models.decoder import Decoder
from jfsm.models.layers.products import linear
from jfsm.models.weights import is_part

TOKENS = np.random.default_rng(0).integers(0, 257, (3, 30))


def widened(params):
    """The same model with ordinary weights."""

    def widen(part):
        scale = part.get("scale")
        plain = {name: array for name, array in part.items() if name != "scale"}
        return plain if scale is None else plain | {"weight": np.asarray(part["weight"]) * scale[..., None]}

    weights = jax.tree.map(widen, modules.plain(params), is_leaf=is_part)
    return Decoder(params._config, weights, params.vocabulary)


@pytest.mark.parametrize(
    "family", ["gpt2", "llama-untied", pytest.param("gemma4-moe", marks=pytest.mark.slow)]
)
def test_a_model_runs_its_rounded_weights(references, family):
    exact, rounded = (
        jfsm.load(references / family, dtype="float32", quantize=form) for form in (None, "int8")
    )
    plain = widened(rounded)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(rounded)) < 0.7 * sum(
        x.nbytes for x in jax.tree.leaves(exact)
    )
    for ours, theirs in zip(*map(jax.tree.leaves, (plain, exact)), strict=True):
        assert (np.abs(ours - theirs) <= np.abs(theirs).max(-1, keepdims=True) / 253.9).all()

    @jax.jit
    def logits(params):  # The prompts are many rows for a product, and the step is few.
        first, cache = params.prefill(TOKENS, TOKENS >= 0, 31)
        return first, params.step(TOKENS[:, 0], cache)[0]

    np.testing.assert_allclose(logits(rounded), logits(plain), atol=1e-4)


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_one_row_drafts_and_is_scored(references, dtype):
    call = jfsm.load(references / "llama", dtype=dtype, quantize="int8"), jfsm.regex("abc[0-9]{4}"), "Once"
    out = jfsm.generate(*call, max_tokens=8, draft_tokens=3 * (dtype == "float32"))
    assert out.matched
    np.testing.assert_allclose(jfsm.score(*call, out).model_logprobs, out.model_logprobs, atol=0.1)


def test_a_gradient_through_8_bit_weights_is_right_and_stores_no_product_for_each_weight():
    random = np.random.default_rng(0)
    part = {
        "weight": random.integers(-127, 128, (512, 256), np.int8),
        "scale": random.random(512, np.float32),
    }
    x = np.ones((1, 32, 256), np.float32)
    gradient = jax.jit(jax.grad(lambda x, part: linear(part, x).sum()))
    np.testing.assert_allclose(gradient(x, part)[0, 0], part["scale"] @ part["weight"], atol=0.01)
    assert gradient.lower(x, part).compile().memory_analysis().temp_size_in_bytes < 16 * part["weight"].size


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_rows_of_any_size_are_within_a_step(monkeypatch, dtype):
    monkeypatch.setattr(tensors, "BLOCK_ENTRIES", 100)
    matrix = np.random.default_rng(0).normal(size=(7, 40)) * np.array([0, 1e-2, 1, 1e3, 1, 1, 1])[:, None]
    matrix[4:6, 3] = np.nan, np.inf
    rounded, scales = tensors.to_int8(matrix.astype(np.float32), np.dtype(dtype))
    good, scales = [0, 1, 2, 3, 6], scales.astype(float)
    assert (np.abs(rounded[good] * scales[good, None] - matrix[good]) <= 0.51 * scales[good, None]).all()
    assert np.abs(rounded[good]).max(axis=1).tolist() == [0, 127, 127, 127, 127]
    assert not np.isfinite(scales[4:6]).any()


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"quantize": True}, {"dtype": "int8"}], ids=str)
def test_other_forms_are_refused_with_the_right_one(references, options):
    with pytest.raises(jfsm.Error, match=r'quantize.*"int8"'):
        jfsm.load(references / "llama", **options)


@pytest.mark.hub
@pytest.mark.slow
def test_a_real_models_log_probabilities_move_little(smollm):
    rounded = jfsm.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", quantize="int8")
    ids = np.array(
        [smollm.tokenizer("The Nile flows north through eleven countries, to the sea.")["input_ids"]]
    )
    ours, theirs = (np.asarray(jax.nn.log_softmax(each.forward(ids, ids >= 0))) for each in (rounded, smollm))
    assert 0 < (np.exp(theirs) * (theirs - ours)).sum(-1).mean() < 0.015
