import dataclasses
import importlib
import re

import jax
import numpy as np
import pytest

import jfsm

VOCABULARY = jfsm.Vocabulary([bytes([byte]) for byte in range(256)] + [None], eos_ids=256)
PATTERN = "[0-9]{3}-[a-z]{4}"


def example(name):
    if name == "tunix":
        pytest.importorskip("tunix")
    return importlib.import_module(f"models.examples.{name}_model")


@pytest.fixture(autouse=True)
def usual_broadcasting():
    with jax.numpy_rank_promotion("allow"):  # Other libraries rely on it.
        yield


@pytest.mark.parametrize("name", ["linen", "nnx", "tunix"])
@pytest.mark.slow
def test_an_example_is_consistent_and_generates(name):
    params = example(name).tiny_model(VOCABULARY)
    jfsm.check_model(params)
    prompts = [list(b"Code: "), list(b"x")]
    samples = jfsm.generate(
        params, jfsm.regex(PATTERN), prompts, max_tokens=8, key=jax.random.key(0), num_samples=2
    )
    assert [bool(re.fullmatch(PATTERN, text)) for row in samples.text for text in row] == [True] * 4


def test_the_tunix_adapter_gives_the_logits_of_the_bare_model():
    tunix_model = example("tunix")
    params, prompt = tunix_model.tiny_model(VOCABULARY), list(b"Code: ")
    generation = jfsm.generate(params, jfsm.regex(PATTERN), prompt, max_tokens=8)
    tokens = np.array([prompt + generation.tokens.tolist()])
    logits, _ = jax.jit(
        lambda: params.module(tokens, np.arange(14)[None], None, np.tri(14, dtype=bool)[None])
    )()
    expected = jax.nn.log_softmax(logits[0])[np.arange(5, 13), tokens[0, 6:]]
    np.testing.assert_allclose(generation.model_logprobs, expected, atol=1e-5)

    again = jfsm.generate(tunix_model.tiny_model(VOCABULARY), jfsm.regex(PATTERN), prompt, max_tokens=8)
    assert again.text == generation.text

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Maskless(tunix_model.TunixModel):
        # jit can mistake one registered dataclass for another with the same fields.
        fault: str = dataclasses.field(default="no mask", metadata={"static": True})

        def prefill(self, tokens, mask, max_len):
            return super().prefill(tokens, mask | True, max_len)

    with pytest.raises(jfsm.Error, match="ids in the padding"):
        jfsm.check_model(Maskless(params.graph, params.weights, VOCABULARY))
