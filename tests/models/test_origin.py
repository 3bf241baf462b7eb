"""Checkpoints of one shape that pass through one jitted function each keep what is their own."""

import json
import pickle
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from tokenizers import normalizers

import jfsm
from tests.models.test_saving import files_in


def edit(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


@pytest.fixture
def step():
    return jax.jit(lambda params: params)


def assert_is_saved_alike(params, expected, tmp_path):
    jfsm.save(params, tmp_path / "found")
    jfsm.save(expected, tmp_path / "expected")
    assert files_in(tmp_path / "found") == files_in(tmp_path / "expected")


@pytest.mark.parametrize(
    ("filename", "fields"),
    [
        ("generation_config.json", {"suppress_tokens": [7]}),
        ("config.json", {"attention_dropout": 0.1}),
        ("tokenizer_config.json", {"pad_token": "<|endoftext|>"}),
    ],
)
def test_a_folder_that_changed_between_two_loads(checkpoint, step, tmp_path, filename, fields):
    step(jfsm.load(folder := checkpoint()))
    edit(folder / filename, **fields)
    second = jfsm.load(folder)
    assert_is_saved_alike(step(second), second, tmp_path)
    assert step(second).suppressed_ids == tuple(fields.get("suppress_tokens", ()))


@pytest.mark.parametrize("is_of_the_first", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: setattr(tokenizer, "chat_template", "{{ messages }}"),
        lambda tokenizer: setattr(tokenizer, "pad_token", "!"),
        lambda tokenizer: setattr(tokenizer, "model_max_length", 99),
        lambda tokenizer: setattr(tokenizer.backend_tokenizer, "normalizer", normalizers.NFC()),
        lambda tokenizer: tokenizer.add_tokens(["<new>"]),
    ],
)
def test_a_tokenizer_that_changed_after_loading(references, change, is_of_the_first):
    traced = jax.jit(lambda params: params)
    first, second = jfsm.load(references / "llama"), jfsm.load(references / "llama")
    for params in (first, second):
        traced.eval_shape(params)
    change((first if is_of_the_first else second).tokenizer)
    for params in (first, second):
        assert traced.eval_shape(params).tokenizer is params.tokenizer


@pytest.mark.parametrize("jit", [jax.jit, nnx.jit])
def test_a_copy_keeps_its_name(checkpoint, references, tmp_path, jit):
    step = jit(lambda params: jax.tree.map(lambda leaf: leaf, params))
    step(jfsm.load(references / "llama"))
    second = step(jfsm.load(folder := checkpoint()))
    assert second.tokenizer.name_or_path == str(folder)
    jfsm.lora.save(jfsm.lora.add(second, key=jax.random.key(0), targets="v_proj"), tmp_path / "adapter")
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(folder)


def test_two_loads_share_programs_after_their_tokenizers_are_used(references):
    first, second = jfsm.load(references / "llama"), jfsm.load(references / "llama")
    first.tokenizer(["a", "bc"], truncation=True, max_length=1)
    structure = jax.tree.structure(first)
    assert structure == jax.tree.structure(second) == pickle.loads(pickle.dumps(structure))
    assert nnx.graphdef(first) == nnx.graphdef(second)


def test_two_checkpoints_can_be_averaged_and_share_an_optimizer_state(references, tmp_path):
    edit(shutil.copytree(references / "llama", tmp_path / "b") / "generation_config.json", do_sample=True)
    first, second = (jax.tree.map(np.asarray, jfsm.load(f)) for f in (references / "llama", tmp_path / "b"))
    mean = jax.tree.map(lambda a, b: (a + b) / 2, second, first)
    assert jax.tree.structure(mean) == jax.tree.structure(second) != jax.tree.structure(first)
    optimizer = optax.sgd(0.1, momentum=0.9)

    def update(params, state):
        return optax.apply_updates(params, optimizer.update(params, state)[0])

    assert jax.eval_shape(update, second, jax.eval_shape(optimizer.init, first)).tokenizer is second.tokenizer
