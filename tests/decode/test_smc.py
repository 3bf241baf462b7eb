"""Particles beside sums over every sequence of tokens."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import jfsm
from jfsm import Finish
from tests.decode.test_beams import BUDGET, PARAMS, PIECES, PROMPTS, every_sequence
from tests.decode.toys import Script, constant, vocabulary_of

KEY = jax.random.key(0)
PATTERN = r"a+b?\.|ab|b\.?a*"
GRAMMAR = 'root ::= "a" root "b" | "."', r"\.|a\.b|aa\.bb"  # Deeper texts do not fit the budget.


def exact(prompt, pattern, stop=None, factor=lambda ids: 1):
    """The probability that the model writes each text and ends, unaided."""
    found = collections.Counter()
    for ids, (unended, ended) in every_sequence(prompt).items():
        text, before = ("".join(PIECES[id_] for id_ in part) for part in (ids, ids[:-1]))
        if stop and stop in text:
            found[text] += np.exp(unended) * (stop not in before)
        elif re.fullmatch(pattern, text):
            found[text] += np.exp(ended) * factor(ids)
    return found


def distance(texts, shares, expected):
    """In total variation."""
    found, total = collections.Counter(), sum(expected.values())
    for text, share in zip(texts, shares, strict=True):
        found[text] += share
    return sum(abs(found[text] - expected[text] / total) for text in {*found, *expected}) / 2


def assert_estimates(out, expected):
    for texts, scores, each in zip(out.text, np.asarray(out.scores), expected, strict=True):
        assert distance(texts, softmax(scores), each) < 0.03
        assert np.exp(logsumexp(scores)) == pytest.approx(sum(each.values()), rel=0.05)


def particles(fsm, **options):
    return jfsm.smc(
        PARAMS, fsm, PROMPTS, **{"num_particles": 4096, "key": KEY, "max_tokens": BUDGET} | options
    )


@pytest.mark.parametrize("resample_below", [0.0, 1.0])
@pytest.mark.parametrize(
    ("fsm", "pattern"),
    [
        (jfsm.regex(PATTERN), PATTERN),
        pytest.param(jfsm.from_gbnf(GRAMMAR[0]), GRAMMAR[1], marks=pytest.mark.slow),
    ],
    ids=["regex", "grammar"],
)
def test_many_particles_give_the_models_own_distribution(fsm, pattern, resample_below):
    out, expected = (
        particles(fsm, resample_below=resample_below),
        [exact(prompt, pattern) for prompt in PROMPTS],
    )
    assert_estimates(out, expected)
    if not resample_below:  # Without their weights they are what masking gives, which is far from it.
        assert max(distance(t, [1 / 4096] * 4096, e) for t, e in zip(out.text, expected, strict=True)) > 0.2
    shares = softmax(np.asarray(out.scores), axis=1)
    np.testing.assert_allclose(out.effective_sample_size, 1 / (shares**2).sum(axis=1), rtol=1e-3)


@pytest.mark.slow
def test_resampling_keeps_the_weights_even():
    """Each b costs a particle much, since the model seldom follows it with an a."""
    call = constant(vocabulary_of("a", "b"), [0, 1, 0]), jfsm.regex("(a[ab]|ba){8}"), [0]
    never, adaptive = (
        jfsm.smc(*call, num_particles=256, key=KEY, max_tokens=16, resample_below=share) for share in (0, 0.5)
    )
    assert never.effective_sample_size < 64 < 96 < adaptive.effective_sample_size


@pytest.mark.parametrize("resample_below", [0.0, 1.0])
@pytest.mark.slow
def test_four_particles_are_unbiased(resample_below):
    prompts = np.tile(PROMPTS[0], (8192, 1))
    options = {"num_particles": 4, "key": KEY, "max_tokens": BUDGET, "resample_below": resample_below}
    estimates = np.exp(np.asarray(jfsm.smc(PARAMS, jfsm.regex(PATTERN), prompts, **options).scores)).sum(
        axis=1
    )
    error = estimates.std() / len(estimates) ** 0.5
    assert (
        abs(estimates.mean() - sum(exact(PROMPTS[0], PATTERN).values())) < 3 * error < 0.05 * estimates.mean()
    )


@pytest.mark.slow
def test_a_stop_pays_nothing_for_ending_and_a_budget_changes_no_estimate():
    out = particles([None, jfsm.regex("[ab]{5}")], stop_at=".", close_in_budget=True)
    expected = [exact(PROMPTS[0], ".*", stop="."), exact(PROMPTS[1], "[ab]{5}")]
    assert_estimates(out, expected)
    assert (out.scores > -np.inf).all()


@pytest.mark.slow
def test_a_potential_counts_at_the_end_and_only_guides_before():
    def potential(bonus, so_far):
        assert so_far.tokens.shape == (2, 4096, BUDGET)
        guess = jnp.where(so_far.finish_reason == 0, 0.5 * (so_far.tokens[..., 0] == 1), 0.0)
        return jnp.where(so_far.tokens[..., 0] == 2, -jnp.inf, bonus * (so_far.tokens == 0).sum(-1) + guess)

    def factor(ids):
        return (ids[0] != 2) * np.exp(0.7 * ids.count(0))

    out = particles(jfsm.regex(PATTERN), potential=jax.tree_util.Partial(potential, 0.7), resample_below=0.9)
    assert_estimates(out, [exact(prompt, PATTERN, factor=factor) for prompt in PROMPTS])


def test_a_prompt_whose_particles_all_die_fails_alone():
    """In turn: sound, no allowed token, no ending, a NaN, all -inf, and a text past the budget."""
    logits = np.zeros((6, 3, 6), np.float32)
    logits[1, 1, 0], logits[2, 2, 5], logits[3, 1, 1], logits[4, 2] = -np.inf, -np.inf, np.nan, -np.inf
    params, fsms = (
        Script(jnp.asarray(logits), vocabulary_of(*"abcde")),
        [jfsm.regex("aa")] * 5 + [jfsm.regex("a{4}")],
    )
    out = jax.device_get(
        jfsm.smc(params, fsms, np.arange(6)[:, None], num_particles=2, key=KEY, max_tokens=3)
    )
    np.testing.assert_allclose(out.scores, [[np.log(1 / 6**3 / 2)] * 2] + [[-np.inf] * 2] * 5, atol=1e-5)
    assert out.finish_reason[:, 0].tolist() == [Finish.END] + [Finish.ERROR] * 5
    assert out.text == [["aa"] * 2] + [[""] * 2] * 5
    assert out.effective_sample_size.tolist() == [2, 0, 0, 0, 0, 0]
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(out))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0.5}, "`temperature` is not supported"),
        ({"key": None}, "need a key"),
        ({"num_particles": 0}, "`num_particles` must be"),
        ({"resample_below": 2}, "`resample_below` must be"),
        ({"potential": 1.0}, "`potential` must be a function"),
        (
            {"potential": lambda so_far: so_far.matched},
            r"must give a float for each particle, in the shape \[2, 4096\]",
        ),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(jfsm.Error, match=message):
        particles(None, **options)
