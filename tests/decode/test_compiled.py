"""The loop as a JAX program: what it lowers to, how often, and under which transformations."""

import dataclasses
import re
import string
import types

import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest

import jfsm
from jfsm.decode.engine.sampling import Sampler, sample
from jfsm.decode.inputs.tuning import fit_shapes
from jfsm.decode.prompts import Prompts
from tests.decode.toys import Script, constant, random_bound, vocabulary_of

pytestmark = pytest.mark.usefixtures("optimised")

LETTERS = vocabulary_of("a", "b", "c", "ab", " ")
PROMPTS = np.array([[0, 1], [2, 3], [4, 0]])
KEYS = jax.random.split(jax.random.key(0), 3)

PATTERNS = [
    r"[0-9]{4}-[0-9]{2}-[0-9]{2}",
    r"\d+",
    r"-?\d+(\.\d+)?",
    r"yes|no",
    r"[A-D]",
    r"\w+",
    r"\w+@\w+\.com",
    r"[A-Z][a-z]+ [A-Z][a-z]+",
    r"(\d{1,3}\.){3}\d{1,3}",
    r'"[^"\\]{0,40}"',
    r".{1,80}",
    r"[^\n]+\n",
    r"(?i)true|false",
    r"#[0-9a-f]{6}",
    r"\(\d{3}\) \d{3}-\d{4}",
    r"https?://[a-z.]+(/[a-z]*)*",
    r"([a-z]+ ){10}",
    r"(?=.*[0-9])[a-z0-9]{8}",
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    r'\{"name": "[a-z ]+", "age": \d+\}',
]


def run(params, prompt, key):
    return jfsm.generate(
        params, jfsm.regex("[abc ]{3,9}"), prompt, key=key, max_tokens=6, stop_at="b ", top_p=0.9
    )


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_generate_lowers_to_a_loop_without_callbacks(platform):
    params = random_bound(LETTERS)
    table = jfsm.compile(jfsm.regex("[abc]+"), params)

    @jax.jit
    def decode(params, table, prompts):
        return jfsm.generate(params, table, prompts, max_tokens=7, stop_at="c").tokens

    module = jax.export.export(decode, platforms=[platform])(params, table, PROMPTS).mlir_module()
    loops = [line for line in module.splitlines() if "stablehlo.while" in line]
    assert sum("tensor<3x7xi32>" in loop for loop in loops) == 1  # One loop carries the tokens.
    assert not re.search(r"stablehlo\.(custom_call|send|recv|infeed|outfeed)|callback\b", module)


def compilations_for_twenty_patterns(vocabulary, compiled):
    params = constant(vocabulary, np.random.default_rng(0).normal(size=len(vocabulary)))
    stops = [None, "\n", ["END", "###"], *(f"stop {index}" for index in range(17))]
    for index, (pattern, stop) in enumerate(zip(PATTERNS, stops, strict=True)):
        prompt = [0] * (1 + index % 9)
        options = {"max_tokens": 20 + index % 3, "stop_at": stop, "temperature": index % 3 * 0.7}
        out = jfsm.generate(params, jfsm.regex(pattern), prompt, key=KEYS[0], **options)
        assert out.finish_reason != jfsm.Finish.ERROR
    return compiled.count("_run")


def test_twenty_patterns_and_stop_strings_compile_the_loop_at_most_twice(compiled):
    pairs = [first + second for first in string.ascii_lowercase for second in string.printable]
    assert (
        1
        <= compilations_for_twenty_patterns(
            vocabulary_of(*(bytes([b]) for b in range(256)), *pairs), compiled
        )
        <= 2
    )


@pytest.mark.hub
def test_they_do_on_a_real_vocabulary_too(smollm, compiled):
    assert 1 <= compilations_for_twenty_patterns(smollm.vocabulary, compiled) <= 2


@pytest.mark.slow
def test_jit_and_vmap_give_the_eager_result():
    params = random_bound(LETTERS)
    jitted = jax.jit(run)(params, PROMPTS, KEYS)  # first, so that the caches are filled under a trace
    eager = run(params, PROMPTS, KEYS)
    mapped = jax.vmap(run, (None, 0, 0))(params, PROMPTS, KEYS)
    for out in (jitted, mapped):
        assert out.text == eager.text
        np.testing.assert_array_equal(out.finish_reason, eager.finish_reason)
        np.testing.assert_allclose(out.logprobs, eager.logprobs, atol=1e-4)


def test_calls_near_the_end_of_the_context_share_their_shapes():
    params = types.SimpleNamespace(kind=types.SimpleNamespace(context_length=1024, needs_exact_shapes=False))
    prompts = Prompts(np.zeros((1, 800), np.int32), np.ones((1, 800), bool), np.zeros(1, bool))
    fitted = [fit_shapes(params, prompts, max_tokens) for max_tokens in (10, 11, 60)]
    assert {(prompts.tokens.shape[1], capacity) for prompts, capacity in fitted} == {(960, 64)}


@pytest.mark.slow
def test_it_runs_with_64_bit_types_enabled():
    params = random_bound(LETTERS)
    with jax.enable_x64():
        wide = jax.jit(run)(params, PROMPTS, KEYS)
    assert wide.text == run(params, PROMPTS, KEYS).text


def test_the_model_runs_only_until_the_last_row_ends():
    steps = []

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Counted(Script):
        def step(self, token, cache):
            jax.debug.callback(steps.append, cache[1])
            return super().step(token, cache)

    params = Counted(jnp.array([[[1.0, 0, 0]], [[0, 1.0, 0]]]), vocabulary_of("a", "b"))
    assert jfsm.generate(params, jfsm.regex("a|bbb"), [[0], [1]], max_tokens=200).text == ["a", "bbb"]
    jax.effects_barrier()
    assert len(steps) == 3


@pytest.mark.parametrize(("width", "max_tokens"), [(1, 19), (17, 3), (10, 10), (2, 2)])
def test_no_bucket_passes_the_context_length(width, max_tokens):
    lengths = []

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Short(Script):
        context_length = 20

        def prefill(self, tokens, mask, max_len):
            lengths.append(max_len)
            return super().prefill(tokens, mask, max_len)

    params = Short(jnp.array([[[1.0, 0]]]), vocabulary_of("a"))
    assert jfsm.generate(params, None, [0] * width, max_tokens=max_tokens).text == "a" * max_tokens
    assert width + max_tokens <= lengths[0] <= 20
    with pytest.raises(jfsm.LimitError, match="context_length of 20"):
        jfsm.generate(params, None, [0] * width, max_tokens=21 - width)


def test_named_shapes_are_checked_in_tests():
    with pytest.raises(jaxtyping.TypeCheckError, match="uniforms"):
        sample(jnp.zeros((3, 5)), Sampler(jnp.float32(1)), jnp.zeros((1, 2)))
