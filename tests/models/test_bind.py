"""Weights with leaves that are not arrays."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfsm

VOCABULARY = jfsm.Vocabulary([b"a", b"b", None], eos_ids=2)
BIGRAMS = np.array([[0, 1, -2], [1, 0, -2], [0, 0, 0]], np.float32)


def configured(weights, tokens):
    logits = weights["activation"](weights["table"][tokens])[..., : weights["width"]]
    return logits if weights["mode"] == "plain" else -logits.at[..., 2].set(9)


def text(params):
    return jfsm.generate(params, None, [0], max_tokens=3).text


def test_settings_among_the_weights_are_static():
    weights = {"table": BIGRAMS, "activation": jax.nn.relu, "width": 3, "mode": "plain"}
    params = jfsm.bind(configured, weights, VOCABULARY)
    assert [leaf.shape for leaf in jax.tree.leaves(params)] == [(3, 3)]
    assert text(params) == "bab"
    assert text(dataclasses.replace(params, weights=weights | {"mode": "other"})) == "aaa"
    assert jax.jit(lambda params: params)(params).weights["activation"] is jax.nn.relu

    def loss(params):
        return params.forward(jnp.array([[0]]), jnp.array([[True]])).sum()

    assert jax.grad(loss)(params).weights["table"][0].tolist() == [0, 1, 0]


def test_plain_numbers_are_still_leaves():
    assert jax.tree.leaves(jfsm.bind(configured, {"on": True, "scale": 2.0}, VOCABULARY)) == [True, 2.0]


def test_any_other_leaf_is_named():
    with pytest.raises(jfsm.Error, match=r"`params.weights\['layer'\]` is a object"):
        text(jfsm.bind(configured, {"layer": object()}, VOCABULARY))


@pytest.mark.parametrize("with_function", [False, True])
def test_an_equinox_module(with_function):
    nn = pytest.importorskip("equinox").nn
    layers = [nn.Embedding(weight=jnp.asarray(BIGRAMS)), nn.Dropout(0.5, inference=True)]
    module = nn.Sequential(layers + [nn.Lambda(jax.nn.gelu)] * with_function)
    params = jfsm.bind(lambda module, tokens: jax.vmap(jax.vmap(module))(tokens), module, VOCABULARY)
    assert text(params) == "bab"
    assert params.weights is module
