import copy
import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jfsm._errors import Error
from jfsm.models import load
from jfsm.models.layers import chunks
from jfsm.models.layers.products import _on_gpu, linear
from jfsm.models.loading import random_model
from jfsm.tokens import Vocabulary

TOKENS = np.random.default_rng(0).integers(0, 257, (3, 14))
ALL = np.ones(TOKENS.shape, bool)


@pytest.fixture(scope="module", params=["gpt2", "llama", "gemma3-text"])
def model(request, references):
    return load(references / request.param)


def stepped_logits(model, prompts, mask, continuation, max_len=None):
    """The logits after the prompts and after each further token, through the cache."""
    first, cache = model.prefill(prompts, mask, max_len or prompts.shape[1] + continuation.shape[1])
    _, rest = jax.lax.scan(lambda cache, token: model.step(token, cache)[::-1], cache, continuation.T)
    return jnp.concatenate([first[None], rest]).swapaxes(0, 1)


def test_forward_takes_padding_on_either_side(model):
    mask = np.stack([np.roll(np.arange(14) < 9, shift) for shift in (0, 2, 5)] * 2)
    tokens = np.full(mask.shape, 10**6)
    tokens[mask] = np.tile(TOKENS[0, :9], 6)
    alone = model.forward(TOKENS[:1], ALL[:1])[0, :9]
    for logits, real in zip(np.asarray(model.forward(tokens, mask)), mask, strict=True):
        np.testing.assert_allclose(logits[real], alone, atol=5e-5)


def test_gradients_agree_with_finite_differences_beside_a_row_of_padding(model):
    mask = np.arange(14) >= np.array([[0], [4], [14]])

    @jax.jit
    @jax.value_and_grad
    def loss(model):
        losses = optax.softmax_cross_entropy_with_integer_labels(model.forward(TOKENS, mask), TOKENS)
        return (losses * mask).mean()

    _, gradient = loss(model)
    assert all(np.isfinite(leaf).all() and np.any(leaf) for leaf in jax.tree.leaves(gradient))
    up, down = (loss(jax.tree.map(lambda w, g, h=h: w + h * g, model, gradient))[0] for h in (1e-4, -1e-4))
    slope = sum(np.square(np.asarray(leaf)).sum() for leaf in jax.tree.leaves(gradient))
    assert (up - down) / 2e-4 == pytest.approx(slope, rel=1e-2)


def test_optax_and_nnx_take_the_same_step(references):
    model, sgd = load(references / "llama"), optax.sgd(0.1, momentum=0.9)

    def loss(model):
        return jnp.square(model.forward(TOKENS, ALL)).mean()

    @jax.jit
    def with_optax(model):
        return optax.apply_updates(model, sgd.update(jax.grad(loss)(model), sgd.init(model))[0])

    @nnx.jit
    def with_nnx(model, optimizer):
        optimizer.update(model, nnx.grad(loss)(model))

    before, trained = loss(model), with_optax(model)
    with_nnx(model, nnx.Optimizer(model, sgd, wrt=nnx.Param))
    assert loss(trained) < before
    assert loss(model) == pytest.approx(float(loss(trained)), rel=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_gives_close_float32_logits(references, dtype):
    half, full = load(references / "llama-untied", dtype=dtype), load(references / "llama-untied")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(half)} == {dtype}
    expected = np.asarray(full.forward(TOKENS, ALL))
    for rows in (1, 3):
        logits = jax.jit(stepped_logits)(half, TOKENS[:rows, :8], ALL[:rows, :8], TOKENS[:rows, 8:])
        assert logits.dtype == jnp.float32
        np.testing.assert_allclose(logits, expected[:rows, 7:], atol=0.1)


def test_a_step_reads_a_prefix_of_a_long_cache_that_holds_all_that_is_filled(references):
    model = load(references / "llama")
    tokens = np.random.default_rng(0).integers(0, 200, (1, 76))
    mask = np.ones(tokens.shape, bool)

    @jax.jit
    def stepped(model):  # The shortest prefix has 75 slots.
        _, cache = model.prefill(tokens[:, :60], mask[:, :60], 600)
        return jax.lax.scan(lambda cache, token: model.step(token, cache)[::-1], cache, tokens[:, 60:].T)[1]

    np.testing.assert_allclose(stepped(model)[:, 0], model.forward(tokens, mask)[0, 60:], atol=5e-5)
    assert "75xf32" in stepped.trace(model).lower(lowering_platforms=("cpu",)).as_text()


def test_a_gpus_product_on_one_row_equals_numpys():
    weight = np.arange(-6, 6).reshape(4, 3)
    found = jax.jit(_on_gpu)(weight.astype(jnp.bfloat16), weight[:1].astype(jnp.bfloat16))
    np.testing.assert_array_equal(found, weight[:1] @ weight.T)


def test_a_large_product_on_few_rows_equals_numpys():
    rng = np.random.default_rng(0)
    weight, x = (
        rng.normal(size=(1 << 17, 3)).astype(np.float32),
        rng.normal(size=(4, 1, 3)).astype(np.float32),
    )
    np.testing.assert_allclose(jax.jit(linear)({"weight": weight}, x), x @ weight.T, atol=1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the names of a CPU's instructions")
def test_the_loop_copies_neither_cache_nor_weights(model):
    @jax.jit
    def decode(model, steps):
        def body(_, carry):
            return model.step(carry[0].argmax(-1), carry[1])

        return jax.lax.fori_loop(0, steps, body, model.prefill(TOKENS, ALL, 37))[0]

    # The older emitters, which conftest.py picks for their speed, turn each scatter into a loop.
    as_for_users = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}
    text = decode.lower(model, 5).compile(as_for_users).as_text()
    body = re.search(r" while\(.*body=(%[\w.]+)", text)[1]
    instructions = text.split(f"\n{body} ")[1].split("\n}")[0]
    made = re.findall(r"%(\S+) = f32\[([\d,]+)\]\S* (?!get-tuple-element|bitcast)", instructions)
    cache = jax.eval_shape(lambda: model.prefill(TOKENS, ALL, 37)[1].layers)
    large = {tuple(sorted(x.shape)) for x in jax.tree.leaves((model, cache)) if x.ndim > 1}
    names = [name for name, shape in made if tuple(sorted(map(int, shape.split(",")))) in large]
    assert len(names) == len(jax.tree.leaves(cache))
    assert all("scatter" in name for name in names)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_exact_float32_products_unless_the_user_says_otherwise(model, platform):
    def products():
        exported = jax.export.export(
            jax.jit(lambda: stepped_logits(model, TOKENS, ALL, TOKENS)), platforms=[platform]
        )
        return re.findall(r"stablehlo.dot_general.*", exported().mlir_module())

    assert {"HIGHEST" in line for line in products()} == {True}
    with jax.default_matmul_precision("bfloat16"):
        assert {"HIGHEST" in line for line in products()} == {False}


def test_cache_leaves_have_a_batch_axis(model):
    _, cache = jax.eval_shape(lambda: model.prefill(TOKENS, ALL, 20))
    assert {leaf.shape[:1] for leaf in jax.tree.leaves(cache)} == {(3,)}


def test_running_out_of_cache_or_learned_positions_gives_nan(references):
    model = load(references / "gpt2")
    tokens, mask = np.zeros((2, 128), int), np.arange(128) >= np.array([[0], [9]])
    logits, _ = model.step(tokens[:, 0], model.prefill(tokens, mask, 129)[1])
    assert np.isnan(logits).any(1).tolist() == [True, False]

    mask = np.arange(4) >= np.array([[0], [1]])  # Padding takes no slot, so the second row has one more.
    logits = stepped_logits(model, tokens[:, :4], mask, tokens[:, :3], max_len=5)
    assert np.isnan(logits).all(2).tolist() == [[False, False, True, True], [False, False, False, True]]


def test_rows_of_one_cache_stand_at_positions_of_their_own(model):
    def after(length, steps):
        _, cache = model.prefill(TOKENS[:1, :length], ALL[:1, :length], 14)
        for token in TOKENS[:1, length : length + steps].T:
            _, cache = model.step(token, cache)
        return cache

    cache = jax.tree.map(lambda *rows: jnp.concatenate(rows), after(2, 0), after(2, 9), after(7, 1))
    logits, _ = model.step(TOKENS[0, [2, 11, 8]], cache)
    np.testing.assert_allclose(logits, model.forward(TOKENS[:1], ALL[:1])[0, [2, 11, 8]], atol=5e-5)


def test_tokens_that_are_not_committed_leave_no_trace(model):
    @jax.jit
    def read(model, tokens, counts):
        def chunk(cache, arguments):
            hidden, extended = model.extend(arguments[0], cache)
            return model.commit(extended, arguments[1]), model.hidden_to_logits(hidden)

        return jax.lax.scan(chunk, model.new_cache(3, 14), (tokens, counts))[1]

    counts = np.array([[6, 0, 1], [1, 5, 2], [6, 6, 0], [1, 3, 6]])  # 6 is longer than Gemma's window.
    places = (counts.cumsum(0) - counts)[..., None] + np.arange(6)
    rows, kept = np.arange(3)[None, :, None], np.arange(6) < counts[..., None]
    found = read(model, np.where(kept, TOKENS[rows, places.clip(max=13)], 5), counts)
    expected = np.asarray(model.forward(TOKENS, ALL))[rows, places.clip(max=13)]
    np.testing.assert_allclose(found[kept], expected[kept], atol=5e-5)
    assert np.isnan(found[places > 13]).all()


def test_a_sliding_layer_keeps_only_its_window(references):
    model = load(references / "gemma3-text")
    _, cache = jax.eval_shape(lambda: model.prefill(TOKENS, ALL, 500))
    assert [layer.slots for layer in cache.layers] == [4, 500]


@pytest.mark.slow
def test_long_rows_in_chunks_give_the_same_logits_and_gradients(model, monkeypatch):
    def loss(model):
        logits = model.forward(TOKENS, np.arange(14) >= np.array([[0], [4], [9]]))
        return jnp.square(logits).mean(), logits

    whole = jax.grad(loss, has_aux=True)(model)
    monkeypatch.setattr(chunks, "_BYTES", 0)
    monkeypatch.setattr(chunks, "_FEWEST_TOKENS", 5)
    # The decoder's programs are cached by its config, so another name makes it trace them again.
    model = copy.copy(model)
    model._config = dataclasses.replace(model._config, family="in chunks")
    assert "scan" in str(jax.make_jaxpr(loss)(model))
    for found, expected in zip(
        *map(jax.tree.leaves, (jax.grad(loss, has_aux=True)(model), whole)), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=5e-5)


def kept_for_each_row(model, rows, width):
    """The bytes that a gradient keeps of the forward pass, without the weights."""

    def backward(model, ids):
        return jax.vjp(lambda own: own.forward_hidden(ids, ids > 0), model)[1]

    def kept(rows):
        residuals = jax.eval_shape(backward, model, jax.ShapeDtypeStruct((rows, width), jnp.int32))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(residuals))

    return (kept(2 * rows) - kept(rows)) / rows


def test_what_a_gradient_keeps_grows_no_faster_than_the_rows_length(references):
    model = load(references / "llama")
    assert kept_for_each_row(model, 64, 512) < 2.1 * kept_for_each_row(model, 64, 256)


@pytest.mark.slow
def test_a_large_pass_keeps_less_for_the_same_gradient(references, monkeypatch):
    def loss(model):
        """Of samples that share a prompt, so the gradient also passes through a cache."""
        _, prompts = model.prefill(TOKENS[:1], ALL[:1], 14)
        samples = model.fork(prompts, np.zeros(3, int), 14)
        return jnp.sin(model.hidden_to_logits(model.extend(TOKENS, samples, [(prompts, None)])[0])).mean()

    model = load(references / "llama")
    in_a_small_pass = kept_for_each_row(model, 8, 14)
    expected = jax.jit(jax.grad(loss))(model)

    monkeypatch.setattr("jfsm.models.layers.layer._MOST_KEPT_BYTES", 0)
    recomputing = copy.copy(model)
    recomputing._config = dataclasses.replace(model._config, family="recomputing")
    assert kept_for_each_row(recomputing, 8, 14) < in_a_small_pass / 3
    found = jax.jit(jax.grad(loss))(recomputing)
    for ours, wanted in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-4 * np.abs(wanted).max())


def test_bad_shapes(references):
    model = load(references / "llama")
    with pytest.raises(Error, match="share one shape"):
        model.forward(TOKENS, ALL[:, :3])
    with pytest.raises(Error, match="max_len=5"):
        model.prefill(TOKENS, ALL, 5)
    with pytest.raises(Error, match="one token per row"):
        model.step(TOKENS, model.prefill(TOKENS, ALL, 20)[1])


def test_a_random_model_has_the_shapes_of_a_loaded_one(references):
    fields = json.loads((references / "llama/config.json").read_text())
    vocabulary = Vocabulary([b"a", None], [1])
    model = random_model(fields, vocabulary, jax.random.key(0), jnp.bfloat16)
    loaded = load(references / "llama", dtype=jnp.bfloat16)
    assert list(map(jax.typeof, jax.tree.leaves(model))) == list(map(jax.typeof, jax.tree.leaves(loaded)))
    assert model.vocabulary is vocabulary
    assert 0.5 < model.forward(TOKENS, ALL).std() < 2
