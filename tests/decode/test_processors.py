"""Processors, `top_logprobs` and sampling options for each prompt, against NumPy in float64."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest

import jfsm
from jfsm import Finish
from jfsm.processors import frequency_penalty, logit_bias, min_tokens, presence_penalty, repetition_penalty
from tests.decode.toys import Script, constant, random_bound, vocabulary_of

LETTERS = vocabulary_of("a", "b", "c", "d", eos=2)
LOGITS = np.random.default_rng(0).normal(size=(4, 12, 6)).astype(np.float32) - [0, 0, 0, 0, 1, 1]
PARAMS = Script(jnp.asarray(LOGITS, jnp.float32), LETTERS)
PROMPTS = [[2, 2, 1], [3], [0, 2]]  # The second is padded with id 0, which must not count as seen.
KEY = jax.random.key(0)


def log_softmax(logits):
    return logits - np.log(np.exp(logits - logits.max()).sum()) - logits.max()


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        (1.3, [[2, -1.95, 0.38461539, -0.25, 2.30769229, 0], [-2.6, 1.25, -0.5, 3.07692313, -3, 1]]),
        (0.8, [[2, -1.2, 0.625, -0.25, 3.75, 0], [-1.6, 1.25, -0.5, 5, -3, 1]]),
    ],
)
def test_the_repetition_penalty_equals_that_of_transformers(penalty, expected):
    """`expected` is from `RepetitionPenaltyLogitsProcessor` of transformers 5.27.1, one row at a time."""
    logits = np.zeros((3, 6))
    logits[[2, 0]] = [[2, -1.5, 0.5, -0.25, 3, 0], [-2, 1.25, -0.5, 4, -3, 1]]
    options = {"max_tokens": 1, "top_logprobs": 6, "processors": [repetition_penalty(penalty)]}
    out = jfsm.generate(constant(LETTERS, *logits), None, [[1, 4, 4, 2], [3, 0]], **options)
    for tokens, logprobs, row in zip(out.top_tokens[:, 0], out.top_logprobs[:, 0], expected, strict=True):
        np.testing.assert_allclose(logprobs, log_softmax(np.array(row))[tokens], atol=1e-6)


def distribution(prompt, written, temperature, top_k, top_p, min_p):
    """That of the next token under `[abc]+` and the processors of the test below."""
    logits, counts = LOGITS[prompt[-1], len(written)].astype(float), np.bincount(written, minlength=6)
    logits[[1, 3]] += [0.7, 100]
    for token in {*prompt, *written}:
        logits[token] *= 1.4 if logits[token] < 0 else 1 / 1.4
    logits -= 0.3 * (counts > 0) + 0.2 * counts
    logits[[3] if len(written) >= 3 else [3, 4, 5]] = -np.inf
    p = np.exp(log_softmax(logits / (temperature or 1)))
    if temperature:
        p[p < np.sort(p)[-top_k]] = 0
        descending = np.sort(p)[::-1]
        p[p < descending[np.searchsorted(np.cumsum(descending), top_p * p.sum() * (1 - 1e-12))]] = 0
        p[p < min_p * p.max()] = 0
    return p / p.sum()


def test_every_step_follows_the_distribution_of_its_own_prompt():
    each = {"temperature": [0.7, 0, 2], "top_k": [6, 1, 4], "top_p": [0.9, 0.1, 1], "min_p": [0, 0.9, 0.3]}
    processors = [logit_bias({1: 0.7, 3: 100}), repetition_penalty(1.4), presence_penalty(0.3)]
    options = {"processors": [*processors, frequency_penalty(0.2), min_tokens(3)], "top_logprobs": 5, **each}
    arguments = PARAMS, jfsm.regex("[abc]+"), PROMPTS
    out = jax.device_get(jfsm.generate(*arguments, key=KEY, num_samples=8, max_tokens=12, **options))
    assert out.lengths.min() > 3
    assert (out.finish_reason == Finish.END).any()
    for row in np.ndindex(3, 8):
        prompt, tokens, length = PROMPTS[row[0]], out.tokens[row].tolist(), out.lengths[row]
        for place, token in enumerate(tokens[:length]):
            p = distribution(prompt, tokens[:place], *(values[row[0]] for values in each.values()))
            best = np.argsort(-p)[:5]
            assert row[0] != 1 or token == best[0]
            assert np.exp(out.logprobs[row][place]) == pytest.approx(p[token], abs=1e-5)
            assert out.top_tokens[row][place].tolist() == np.where(p[best] > 0, best, -1).tolist()
            np.testing.assert_allclose(np.exp(out.top_logprobs[row][place]), p[best], atol=1e-5)
            raw = log_softmax(LOGITS[prompt[-1], place].astype(float))[token]
            assert out.model_logprobs[row][place] == pytest.approx(raw, abs=1e-5)
        assert (out.top_tokens[row][length:] == 4).all()
        assert (out.top_logprobs[row][length:] == 0).all()
    assert repr(out).startswith("Generation(3 × 8 rows")

    scores = jfsm.score(*arguments, out, **options)
    np.testing.assert_allclose(np.exp(scores.logprobs - out.logprobs), 1, atol=1e-4)
    np.testing.assert_array_equal(scores.top_tokens, out.top_tokens)
    np.testing.assert_allclose(scores.top_logprobs, out.top_logprobs, atol=1e-4)


@pytest.mark.slow
def test_scores_carry_a_processors_state_across_chunks_and_have_gradients():
    params, fsm = random_bound(LETTERS), jfsm.regex("[abc]{30,}")
    options = {"processors": [repetition_penalty(1.2), frequency_penalty(0.3)], "temperature": [0.5, 1, 2]}
    out = jfsm.generate(params, fsm, PROMPTS, key=KEY, max_tokens=50, **options)  # The last chunks overlap.

    def loss(params):
        logprobs = jfsm.score(params, fsm, PROMPTS, out, **options).logprobs
        return logprobs.sum(), logprobs

    gradient, logprobs = jax.jit(jax.grad(loss, has_aux=True))(params)
    np.testing.assert_allclose(np.exp(logprobs - out.logprobs), 1, atol=1e-4)
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(gradient))


def test_a_bias_on_a_masked_token_changes_nothing_and_new_values_compile_nothing(compiled):
    def run(biases, penalty=1.0, least=0, temperature=0.7):
        processors = [logit_bias(biases), repetition_penalty(penalty), presence_penalty(penalty - 1)]
        processors += [frequency_penalty(penalty - 1), min_tokens(least)]
        options = {"key": KEY, "temperature": temperature, "processors": processors, "max_tokens": 12}
        return jfsm.generate(PARAMS, jfsm.regex("[abc]+"), PROMPTS, **options)

    plain = run({})
    compiled.clear()
    results = (dataclasses.replace(out, _sampled_with=None) for out in (run({3: 100}), plain))
    jax.tree.map(np.testing.assert_array_equal, *results)
    assert run({0: 100, 1: -np.inf}, 1.5, 4, temperature=0).text == ["a" * 12] * 3
    assert not compiled


def test_a_bias_of_minus_infinity_bars_a_token_even_when_it_is_the_only_one():
    params, fsms, prompts = random_bound(LETTERS), [jfsm.regex("b"), jfsm.regex("ab*")], [[0], [0]]
    options = {"processors": [logit_bias({1: -np.inf}), min_tokens(3)]}
    out = jfsm.generate(params, fsms, prompts, max_tokens=3, **options)
    assert (out.text, out.finish_reason.tolist()) == (["", "a"], [Finish.ERROR, Finish.END])

    def loss(params):
        return jfsm.score(params, fsms, prompts, out, **options).logprobs.sum()

    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.grad(loss)(params)))


@pytest.mark.slow
def test_it_all_runs_without_jit(monkeypatch):
    options = {"top_k": [3, 2, 6], "top_p": 0.8, "processors": [repetition_penalty(1.3)], "top_logprobs": 2}
    arguments = PARAMS, jfsm.regex("[abc]+"), np.array([[1], [3], [2]])
    expected = jfsm.generate(*arguments, key=KEY, max_tokens=2, **options)
    monkeypatch.setattr(jaxtyping.config, "jaxtyping_disable", True)  # NumPy's arrays now reach the loop.
    with jax.disable_jit():
        found = jfsm.generate(*arguments, key=KEY, max_tokens=2, **options)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)


def test_min_tokens_gives_way_where_only_the_end_can_follow():
    params = constant(LETTERS, [0, 0, 0, 0, 8, 9])
    fsms = [jfsm.regex("a+"), jfsm.regex("ab"), jfsm.regex("a(bbbbbbb)?"), None]
    options = {"max_tokens": 6, "close_in_budget": True, "processors": [min_tokens(4)]}
    out = jfsm.generate(params, fsms, [[0]] * 4, **options)
    assert (out.text, out.finish_reason.tolist()) == (["aaaa", "ab", "a", "aaaa"], [Finish.END] * 4)
    assert out.tokens[2, 1] == 5
    assert out.logprobs[2, 1] == pytest.approx(log_softmax(np.array([8, 9]))[1], abs=1e-6)


class NoEcho(NamedTuple):
    cost: float

    def init(self, tokens, mask, vocab_size):
        return tokens[:, -1]

    def process(self, state, logits, step):
        return logits.at[jnp.arange(len(state)), state].add(-self.cost)

    def advance(self, state, tokens):
        return tokens


def test_a_users_processor_and_traced_values_under_jit():
    @jax.jit
    def run(own, penalty, bias, temperature):
        processors = [own, repetition_penalty(penalty), bias]
        options = {"processors": processors, "temperature": temperature, "key": KEY, "max_tokens": 4}
        return jfsm.generate(constant(LETTERS, *[[3, 2, 0, 0, 0, 0]] * 2), None, [[0], [1]], **options)

    good = {"own": NoEcho(5.0), "penalty": 1.0, "bias": logit_bias({}), "temperature": [0.0, 0.0]}
    assert run(**good).text == ["baba", "abab"]
    assert run(**good | {"own": NoEcho(0.5)}).text == ["aaaa", "aaaa"]
    assert run(**good | {"temperature": [-1.0, 0.0]}).finish_reason.tolist() == [Finish.ERROR, Finish.LENGTH]
    for bad in ({"penalty": 0.0}, {"bias": logit_bias({6: 1})}):
        assert run(**good | bad).finish_reason.tolist() == [Finish.ERROR] * 2


class NoRows(NoEcho):
    def init(self, tokens, mask, vocab_size):
        return 0


class Narrow(NoEcho):
    def process(self, state, logits, step):
        return logits[:, :2]


class Forgetful(NoEcho):
    def advance(self, state, tokens):
        pass


class Unregistered:
    init = process = advance = print


FUNCTIONS = {
    "generate": lambda **options: jfsm.generate(PARAMS, None, PROMPTS, key=KEY, **options),
    "stream": lambda **options: list(jfsm.stream(PARAMS, None, PROMPTS, key=KEY, **options)),
    "generate_batches": lambda **options: list(
        jfsm.generate_batches(PARAMS, None, PROMPTS, key=KEY, **options)
    ),
    "score": lambda **options: jfsm.score(
        PARAMS, None, PROMPTS, jfsm.generate(PARAMS, None, PROMPTS), **options
    ),
}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_bad_option_is_named_with_its_function(function):
    for name, value, message in [
        ("temperature", [1, 1], "2 values for 3 prompts"),
        ("temperature", [1, -1, 1], "0 or more"),
        ("temperature", np.ones((3, 1)), "one of those for each prompt"),
        ("top_k", [1, 2.5, 3], "an integer"),
        ("top_k", [1, [2, 3], 3], "an integer"),
        ("top_p", [1, None, 1], "a number"),
        ("min_p", ["0"] * 3, "a number"),
        ("close_in_budget", [True, False, True], "True or False"),
        ("include_stop", "no", "True or False"),
        ("stop_at", [["a"]] * 2, "2 lists for 3 prompts"),
        ("stop_at", [["a"], [1], []], "a list of strings"),
        ("max_tokens", [1, 2], "2 values for 3 prompts"),
        ("max_tokens", [1, 0, 2], "an integer from 1"),
        ("think_until", 6, "out of range"),
        ("top_logprobs", 7, "6 tokens"),
        ("top_logprobs", -1, "an integer from 0"),
        ("top_logprobs", True, "an integer from 0"),
        ("processors", min_tokens(1), "a list"),
        ("processors", [min_tokens], "init, process and advance"),
        ("processors", [NoEcho], "init, process and advance"),
        ("processors", [Unregistered()], "pytree"),
        ("processors", [min_tokens(1), logit_bias({6: 1})], r"1\].*logit_bias.*id 6"),
        ("processors", [NoRows(1)], "NoRows.init.*3 rows"),
        ("processors", [Narrow(1)], "Narrow.process"),
        ("processors", [Forgetful(1)], "Forgetful.advance"),
    ]:
        with pytest.raises(jfsm.Error, match=f"^{function}: `{name}.*{message}"):
            FUNCTIONS[function](**{name: value})
    with pytest.raises(TypeError, match=rf"{function}\(\) got an unexpected keyword argument 'top_q'"):
        FUNCTIONS[function](top_q=1)


@pytest.mark.parametrize("name", ["processors", "top_logprobs", "temperature", "think_until"])
def test_beam_search_refuses_what_it_cannot_honour(name):
    with pytest.raises(jfsm.UnsupportedError, match=f"^beam_search: `{name}`"):
        jfsm.beam_search(PARAMS, None, PROMPTS, num_beams=2, **{name: 1})


@pytest.mark.parametrize(
    ("make", "value", "name"),
    [
        (repetition_penalty, 0, "penalty"),
        (repetition_penalty, [1.1, 1.2], "penalty"),
        (presence_penalty, np.nan, "penalty"),
        (frequency_penalty, "1", "penalty"),
        (min_tokens, 1.5, "count"),
        (min_tokens, -1, "count"),
        (logit_bias, [1], "biases"),
        (logit_bias, {"a": 1}, "biases"),
        (logit_bias, {-1: 1}, "biases"),
        (logit_bias, {0: 1, 1: np.inf}, r"biases\[1\]"),
        (logit_bias, {1: [1, 2]}, r"biases\[1\]"),
    ],
)
def test_a_processor_checks_its_own_argument(make, value, name):
    with pytest.raises(jfsm.Error, match=f"^{make.__name__}: .*`{name}"):
        make(value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "processors",
    [
        [logit_bias({1: -np.inf}), min_tokens(2), frequency_penalty(0.5)],
        [presence_penalty(5.0), repetition_penalty(9.0)],
    ],
)
def test_healing_that_crosses_nothing_does_not_change_what_processors_do(processors):
    """The second prompt has no token to take back."""
    params, prompts = constant(LETTERS, *[[1, 2, 0.5, 0, 1.8, -9]] * 4), [[0, 1], [2], [3, 0]]
    plain = jfsm.generate(params, None, prompts, max_tokens=4, processors=processors)
    options = {"max_tokens": 5, "processors": processors, "heal": True}
    healed = jfsm.generate(params, None, prompts, **options)
    batches = jfsm.generate_batches(params, None, prompts, batch_size=2, progress=False, **options)
    assert [text[:4] for text in healed.text] == plain.text
    assert [text for batch in batches for text in batch.text] == healed.text
    np.testing.assert_allclose(healed.logprobs[::2, 1:], plain.logprobs[::2], atol=1e-6)


def test_a_token_that_crosses_the_prompts_end_is_processed_and_counted():
    params = constant(vocabulary_of("a", " ", " a"), *[[1, 0, 5, 3]] * 2)

    def tokens(*processors):
        out = jfsm.generate(params, jfsm.regex("a+"), [0, 1], max_tokens=4, heal=True, processors=processors)
        return out.tokens[: out.lengths].tolist()

    assert tokens(min_tokens(1)) == [2, 3]
    assert tokens(min_tokens(2)) == [2, 0, 3]
    assert tokens(logit_bias({2: -np.inf})) == [1, 0, 3]


class Fading(NamedTuple):
    start: float

    def check(self, vocabulary):
        pass

    def init(self, tokens, mask, vocab_size):
        return jnp.full((len(tokens), vocab_size), self.start)

    def process(self, state, logits, step):
        return logits - 5 * state

    def advance(self, state, tokens):
        return state / 2 + 0.9 * jax.nn.one_hot(tokens, state.shape[1])


def test_a_state_is_never_rounded_in_silence():
    call = functools.partial(
        jfsm.generate, constant(vocabulary_of("a", "b"), [3, 2, -9]), None, [0], max_tokens=4
    )
    assert call(processors=[Fading(0.0)]).text == "abab"
    with pytest.raises(jfsm.Error, match=r"`Fading\.advance` gives float32 where `init` gives int32"):
        call(processors=[Fading(0)])
