"""A loaded model is an ordinary Flax one."""

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import jfsm
from tests.models.test_loading import assert_same


def test_a_filter_picks_weights_by_name(references):
    state = nnx.state(jfsm.load(references / "qwen2"), nnx.All(nnx.Param, nnx.PathContains("bias")))
    assert [path for path, _ in nnx.to_flat_state(state)] == [("layers", n, "qkv", "bias") for n in (0, 1)]


def test_the_leaves_come_in_a_fixed_order(checkpoint, references):
    """A list of leaves that was kept must still fit."""
    paths = [
        jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(jfsm.load(references / "llama"))
    ]
    parts = ["attention_norm", "down", "mlp_norm", "out", "qkv", "up"]
    names = ["embedding", *(f"layers[{layer}].{part}" for layer in (0, 1) for part in parts), "norm"]
    assert paths == [f".{name}.weight.value" for name in names]


def test_a_mask_from_paths_freezes_weights(references):
    params = jax.tree.map(np.asarray, jfsm.load(references / "llama"))
    frozen = jax.tree.map_with_path(lambda path, _: "norm" not in jax.tree_util.keystr(path), params)
    optimizer = optax.masked(optax.set_to_zero(), frozen)
    updates, _ = jax.jit(optimizer.update)(params, optimizer.init(params))
    assert not np.any(updates.layers[1].qkv.weight[...])
    np.testing.assert_array_equal(
        updates.layers[1].mlp_norm.weight[...], params.layers[1].mlp_norm.weight[...]
    )


def test_orbax_saves_and_restores_the_state(references, tmp_path):
    params = jfsm.load(references / "llama")
    blank = jax.tree.map(np.zeros_like, params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(params))
        checkpointer.wait_until_finished()
        nnx.update(blank, checkpointer.restore(tmp_path / "state", nnx.state(params)))
    assert_same(blank, params)


def test_a_weight_that_is_assigned_is_used(references):
    params, tokens = jfsm.load(references / "llama"), np.ones((1, 14), int)
    params.note = "An attribute of the user's own."
    assert np.any(params.forward(tokens, tokens > 0))
    params.norm.weight[...] *= 0
    assert not np.any(params.forward(tokens, tokens > 0))
