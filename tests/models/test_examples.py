import importlib
import re

import jax
import pytest

import jfsm

VOCABULARY = jfsm.Vocabulary([bytes([byte]) for byte in range(256)] + [None], eos_ids=256)
PATTERN = "[0-9]{3}-[a-z]{4}"


def example(name):
    return importlib.import_module(f"models.examples.{name}_model")


@pytest.fixture(autouse=True)
def usual_broadcasting():
    with jax.numpy_rank_promotion("allow"):  # Other libraries rely on it.
        yield


@pytest.mark.parametrize("name", ["linen", "nnx"])
@pytest.mark.slow
def test_an_example_is_consistent_and_generates(name):
    params = example(name).tiny_model(VOCABULARY)
    jfsm.check_model(params)
    prompts = [list(b"Code: "), list(b"x")]
    samples = jfsm.generate(
        params, jfsm.regex(PATTERN), prompts, max_tokens=8, key=jax.random.key(0), num_samples=2
    )
    assert [bool(re.fullmatch(PATTERN, text)) for row in samples.text for text in row] == [True] * 4
