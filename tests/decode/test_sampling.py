import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfsm
from jfsm.decode.engine.sampling import Sampler, inverse_cdf, largest, sample
from tests.decode.toys import constant, vocabulary_of

SAMPLERS = [
    {},
    {"temperature": 0.5},
    {"temperature": 3.0, "top_k": 10**6, "top_p": 1.0},  # These filters keep everything.
    {"top_k": 3},
    {"top_p": 0.8},
    {"min_p": 0.2},
    {"temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.1},
]


def exact_distribution(logits, allowed, temperature=1.0, top_k=None, top_p=None, min_p=None):
    """By sorting, in float64."""
    p = np.where(allowed, np.exp((logits.astype(float) - logits[allowed].max()) / temperature), 0.0)
    if top_k is not None:
        p[p < np.sort(p)[::-1][:top_k][-1]] = 0
    if top_p is not None and top_p < 1:
        descending = np.sort(p)[::-1]
        p[p < descending[np.searchsorted(np.cumsum(descending), top_p * p.sum())]] = 0
    if min_p is not None:
        p[p < min_p * p.max()] = 0
    return p / p.sum()


@pytest.mark.usefixtures("optimised")  # Otherwise its many rows take longer to run than to compile.
@pytest.mark.parametrize("options", SAMPLERS, ids=str)
def test_frequencies_and_logprobs_follow_the_exact_masked_distribution(options):
    rng = np.random.default_rng(0)
    names = [f"{index:04}" for index in range(1100)]  # three blocks
    allowed = np.isin(np.arange(1101), [0, 511, 512, 1099, *rng.choice(1100, 16)])
    logits = rng.normal(size=1101).astype(np.float32) + 4 * ~allowed
    params = constant(vocabulary_of(*names), logits)
    fsm = jfsm.choice([names[index] for index in np.flatnonzero(allowed)])
    draws = 8000
    out = jfsm.generate(
        params, fsm, np.zeros((draws, 1), int), max_tokens=1, key=jax.random.key(1), **options
    )

    expected = exact_distribution(logits, allowed, **options)
    tokens = np.asarray(out.tokens[:, 0])
    counts = np.bincount(tokens, minlength=1101)
    assert np.all(np.abs(counts - draws * expected) <= 4.5 * np.sqrt(draws * expected * (1 - expected)))
    np.testing.assert_allclose(out.logprobs[:, 0], np.log(expected[tokens]), atol=1e-5)
    raw = logits - np.log(np.exp(logits.astype(float)).sum())
    np.testing.assert_allclose(out.model_logprobs[:, 0], raw[tokens], atol=1e-5)


@pytest.mark.parametrize("shift", [-1000.0, -3.0, 0.0, 50.0])
def test_filters_keep_what_sorting_keeps_on_wide_rows_with_ties(shift):
    rng = np.random.default_rng(2)
    logits = (np.round(rng.normal(size=(24, 3000)) * 24) / 8 + shift).astype(np.float32)
    allowed = rng.random(logits.shape) < 0.7
    options = {"temperature": 0.9, "top_k": 400, "top_p": 0.93}
    sampler = Sampler(np.float32(0.9), np.int32(400), np.float32(0.93))
    draw = jax.jit(sample)(np.where(allowed, logits, -np.inf), sampler, rng.random((24, 2), np.float32))
    for row, token in enumerate(np.asarray(draw.token)):
        expected = exact_distribution(logits[row], allowed[row], **options)[token]
        assert float(draw.logprob[row]) == pytest.approx(np.log(expected), abs=1e-4)


def test_no_boundary_picks_an_entry_of_weight_zero():
    rng = np.random.default_rng(3)
    for _ in range(20):
        weights = (np.exp(rng.normal(size=512) * 6) * (rng.random(512) < 0.4)).astype(np.float32)
        weights[[0, -1]] = 0
        ends = np.asarray(jnp.cumsum(weights))
        edges = ends / ends[-1]
        uniforms = np.concatenate([[0], edges, np.nextafter(edges, 0), np.nextafter(edges, 2)])
        rows = np.broadcast_to(weights, (len(uniforms), 512))
        assert np.all(weights[jax.jit(inverse_cdf)(rows, uniforms.astype(np.float32))[0]] > 0)


@pytest.mark.parametrize(
    "sampler", [Sampler(np.float32(1)), Sampler(np.float32(2), np.int32(5), np.float32(0.9))]
)
def test_extreme_random_numbers_never_pick_a_forbidden_token(sampler):
    rng = np.random.default_rng(4)
    corners = np.array([0, 2**-24, 0.5, 1 - 2**-24, 1], np.float32)
    uniforms = np.tile(np.stack(np.meshgrid(corners, corners), -1).reshape(-1, 2), (8, 1))
    allowed = rng.random((len(uniforms), 2000)) < rng.choice([0.001, 0.3], (len(uniforms), 1))
    allowed[:, 700] = True
    logits = np.where(allowed, rng.normal(size=allowed.shape) * 20, -np.inf).astype(np.float32)
    draw = jax.jit(sample)(logits, sampler, uniforms)
    assert allowed[np.arange(len(allowed)), draw.token].all()
    assert np.isfinite(draw.logprob).all()


@pytest.mark.parametrize(
    "options", [{"top_k": 1}, {"top_p": 1e-30}, {"min_p": 1.0}, {"temperature": 1e-30}], ids=str
)
def test_the_mask_comes_before_the_filters(options):
    params = constant(vocabulary_of("A", "B", "C"), [1, 2, 9, 0])
    out = jfsm.generate(params, jfsm.choice(["A", "B"]), [[0]] * 20, key=jax.random.key(0), **options)
    assert out.text == ["B"] * 20


def test_greedy_logprobs_are_those_of_the_masked_distribution():
    params = constant(vocabulary_of("A", "B", "C"), np.log([0.1, 0.3, 0.5, 0.1]))
    fsm = jfsm.choice(["A", "B"])

    def at_temperature(temperature):
        return jfsm.generate(params, fsm, [0], key=jax.random.key(0), temperature=temperature, top_k=1)

    for out in (jfsm.generate(params, fsm, [0]), at_temperature(0), jax.jit(at_temperature)(0.0)):
        assert out.text == "B"
        np.testing.assert_allclose(np.exp([out.logprobs[0], out.model_logprobs[0]]), [0.75, 0.3], rtol=1e-5)


def test_bfloat16_logits_are_sampled_in_float32():
    params = constant(vocabulary_of(*"abc"), [0.0, 1.0, 2.0, -5.0])
    halved = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), params)
    full, half = (
        jfsm.generate(p, None, [0], key=jax.random.key(0), temperature=0.7) for p in (params, halved)
    )
    np.testing.assert_array_equal(full.logprobs, half.logprobs)


def test_the_largest_of_a_long_row_are_those_of_a_stable_sort():
    values = np.random.default_rng(0).integers(0, 2000, (3, 7000)).astype(np.float32)
    values[1, 2:], values[2, -3:] = -np.inf, 2000
    best, index = jax.jit(largest, static_argnums=1)(values, 6)
    np.testing.assert_array_equal(index, np.argsort(-values, axis=1, kind="stable")[:, :6])
    np.testing.assert_array_equal(best, -np.sort(-values, axis=1)[:, :6])
