import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import transformers

import jfsm
from tests.decode.toys import TEXT, TOKENIZER, Wrapped, constant, tiny_llama, vocabulary_of

PROMPTS = ["a", "a longer one", "ends in ", "four"]
# The rows end at `max_tokens`, at an end-of-text id, where nothing can follow, and at a stop string.
CONSTRAINTS = [
    jfsm.regex("[a-c]{30}"),
    jfsm.regex("[ab]+"),
    jfsm.choice(["yes", "no"]),
    jfsm.regex("[xy]{9}"),
]
OPTIONS = {"max_tokens": 12, "temperature": 0.7, "top_p": 0.9, "stop_at": "xy"}
FIELDS = "logprobs", "model_logprobs", "allowed_mass", "entropy", "lengths"


@pytest.fixture(scope="module")
def out():
    return jfsm.generate(tiny_llama(), CONSTRAINTS, PROMPTS, key=jax.random.key(0), num_samples=3, **OPTIONS)


@pytest.mark.slow
def test_ids_in_every_form_score_as_their_generation(out):
    params, table = tiny_llama(), jfsm.stack(CONSTRAINTS, tiny_llama())
    assert set(out.finish_reason.ravel().tolist()) == {jfsm.Finish.LENGTH, jfsm.Finish.END, jfsm.Finish.STOP}
    mask = np.arange(12) < np.asarray(out.lengths)[..., None]
    ragged = [
        [ids[real].tolist() for ids, real in zip(*rows, strict=True)]
        for rows in zip(np.asarray(out.tokens), mask, strict=False)
    ]

    def score(ids, mask=None):
        return jfsm.score(params, table, PROMPTS, ids, completion_mask=mask, **OPTIONS)

    expected, padded = jfsm.score(params, table, PROMPTS, out), np.where(mask, out.tokens, -100)
    np.testing.assert_allclose(expected.logprobs, out.logprobs, atol=1e-4)
    for scores in (
        score(out.tokens),
        score(ragged),
        score(padded, mask),
        jax.jit(score)(padded, mask),
        score(out.tokens, mask | True),
    ):
        for name in FIELDS:
            np.testing.assert_allclose(getattr(scores, name), getattr(expected, name), atol=1e-4)


def test_ids_are_never_tokenised_again():
    a, b, ab = (TOKENIZER.token_to_id(token) for token in ("a", "b", "ab"))
    scores = jfsm.score(tiny_llama(), None, [a], [[a, b], [ab]], heal=False)
    logprobs = jax.nn.log_softmax(tiny_llama().forward(np.array([[a, a]]), np.ones((1, 2), bool)))[0]
    np.testing.assert_allclose(
        scores.model_logprobs, [[logprobs[0, a], logprobs[1, b]], [logprobs[0, ab], 0]], atol=1e-5
    )
    assert scores.lengths.tolist() == [2, 1]


@pytest.mark.parametrize("wrap", [lambda score: score, jax.jit], ids=["eager", "jit"])
def test_ids_are_healed_only_where_they_spell_the_prompts_end(wrap):
    params = constant(vocabulary_of("x", " ", " a", " b", "a", "b"), np.zeros(7))
    score = wrap(lambda ids: jfsm.score(params, jfsm.choice(["a", "b"]), [[0, 1]] * 3, ids).logprobs)
    # Healed, the first token is " ", " a" or " b". Otherwise it is "a" or "b".
    expected = [[1 / 3, 1], [1 / 3, 1 / 2], [1 / 2, 1]]
    np.testing.assert_allclose(np.exp(score(np.array([[2, 6], [1, 5], [4, 6]]))), expected, atol=1e-6)


def test_ids_of_a_type_that_cannot_hold_the_vocabularys_size():
    params, rows = constant(TEXT, np.zeros(len(TEXT))), [np.array([255], np.uint64), [7]]
    score = functools.partial(jfsm.score, params, None, [0])
    for scores in score(rows), jax.jit(score)(np.array([[255], [7]], np.uint8)):
        np.testing.assert_allclose(scores.logprobs, np.full((2, 1), -np.log(len(TEXT))), atol=1e-5)


def test_entropy_is_that_of_the_sampled_distribution():
    logits = np.array([0.3, -1.0, 2.0, 0.5, 1.0])
    params, fsm = constant(vocabulary_of("a", "b", "c", "d"), logits), jfsm.regex("[abd][ab]c")
    scores = jfsm.score(params, fsm, [0], [0, 1, 2, 4, 4], temperature=0.5)
    expected = [scipy.stats.entropy(np.exp(2 * logits[allowed])) for allowed in ([0, 1, 3], [0, 1])]
    np.testing.assert_allclose(scores.entropy, [*expected, 0, 0, 0], atol=1e-6)
    filtered = jfsm.score(params, fsm, [0], [0, 0, 2], temperature=0.5, top_k=2).entropy
    np.testing.assert_allclose(filtered[0], scipy.stats.entropy(np.exp(2 * logits[[0, 3]])), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda params: params, Wrapped], ids=["forward", "stepwise"])
def test_a_bad_id_harms_no_other_row_or_its_gradient(wrap):
    good, fsm = TOKENIZER.encode("cac").ids, jfsm.regex("[a-c]+")

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def loss(params, ids):
        scores = jfsm.score(wrap(params), fsm, [[5, 6]] * 2, ids)
        weights = jnp.array([[1.0], [0.0]])
        both = jnp.where(jnp.isfinite(scores.logprobs), scores.logprobs, 0) + scores.entropy
        return (weights * both).sum(), scores.logprobs

    (_, expected), gradient = loss(tiny_llama(), np.array([good, good]))
    assert np.isfinite(expected).all()
    for bad in TOKENIZER.token_to_id("z"), len(TEXT), 2**31 - 1, -1:
        (_, logprobs), found = loss(tiny_llama(), np.array([good, [good[0], bad, good[2]]]))
        assert logprobs[1, :2].tolist() == [expected[1, 0], -np.inf]
        np.testing.assert_array_equal(logprobs[0], expected[0])
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6, equal_nan=False), found, gradient
        )


def test_the_entropys_gradient_is_that_of_a_plain_softmax():
    ids, allowed = TOKENIZER.encode("cac").ids, np.array([TOKENIZER.token_to_id(x) for x in "acd"])

    def plain(params):
        logits = params.forward(np.array([[5, *ids[:-1]]]), np.ones((1, 3), bool))[0][:, allowed]
        return -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum()

    found = jax.grad(lambda params: jfsm.score(params, jfsm.regex("[acd]{3}"), [5], ids).entropy.sum())
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4, equal_nan=False),
        found(tiny_llama()),
        jax.jit(jax.grad(plain))(tiny_llama()),
    )


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ([[1, 2], [3, len(TEXT)]], None, rf"Completion \[1\] holds the id {len(TEXT)}"),
        ([[[1], [2]], [[-1], [3, 4]]], None, r"Completion \[1, 0\] holds the id -1"),
        ([[1, 2], [3, 2**40]], None, "out of range"),
        ([[1, 2], [3, 4]], [[1, 1], [0, 1]], r"Completion \[1\] has a gap"),
        ([[1, 2], [3]], [[1, 1], [1, 1]], r"Completion \[1\] has a gap"),
        ([[1, 2], [3, 4]], [1, 1], "`completion_mask` has shape"),
        ([[1.0], [2.0]], None, "must be integers"),
        ([[1], "b"], None, "rows of numbers"),
        ([1, 2], None, "one completion for each prompt"),
        ([[[1]], [[2], [3]]], None, "same number of completions"),
        (
            transformers.BatchEncoding({"input_ids": [[1], [2]], "attention_mask": [[1], [1]]}),
            None,
            "'input_ids'",
        ),
        (["a", "b"], [[1], [1]], "goes with completions that are token ids"),
    ],
)
def test_bad_ids(ids, mask, message):
    with pytest.raises(jfsm.Error, match=message):
        jfsm.score(tiny_llama(), None, ["a", "b"], ids, completion_mask=mask)
