import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfsm
from jfsm.models.loading import random_model
from tests.decode.toys import TEXT, TOKENIZER, Wrapped, random_bound, reciting, tiny_llama, vocabulary_of

PROMPTS = ["a", "a longer one", "two", "four"]
CONSTRAINTS = [jfsm.regex(r"[a-c]{3,}\."), None, jfsm.choice(["yes", "no"]), jfsm.regex("[ab ]+")]
KEY = jax.random.key(0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WithForward(Wrapped):
    def forward(self, tokens, mask):
        return self.inner.forward(tokens, mask)


def next_logprobs(text):
    """The oracle: the model's log-probabilities after every token of a text."""
    ids = np.array([TOKENIZER.encode(text).ids])
    padded = np.pad(ids, ((0, 0), (0, 24 - ids.shape[1])))
    return np.asarray(jax.nn.log_softmax(tiny_llama().forward(padded, padded >= 0)))[0, : ids.shape[1]]


def whole_logprob(prompt, text):
    logprobs, ids = next_logprobs(prompt + text), TOKENIZER.encode(text).ids
    return logprobs[len(logprobs) - 1 - len(ids) + np.arange(len(ids)), ids].sum() + np.logaddexp(
        *logprobs[-1, 256:258]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "wrappers"),
    [
        (
            {"temperature": 0.7, "stop_at": "b ", "close_in_budget": True},
            [lambda params: params, lambda params: WithForward(params, "forward")],
        ),
        (
            {
                "think_until": "<mark>",
                "think_tokens": 3,
                "close_in_budget": True,
                "top_k": 40,
                "top_p": 0.9,
                "min_p": 0.01,
            },
            [Wrapped],
        ),
    ],
    ids=["budget", "thinking"],
)
def test_on_policy_scores_equal_those_of_sampling(options, wrappers):
    params = tiny_llama()
    out = jfsm.generate(params, CONSTRAINTS, PROMPTS, key=KEY, num_samples=6, max_tokens=35, **options)
    assert out.forced.any() or "think_until" in options
    for wrap in wrappers:
        scores = jfsm.score(wrap(params), CONSTRAINTS, PROMPTS, out, **options)
        np.testing.assert_allclose(np.exp(scores.logprobs - out.logprobs), 1, atol=1e-4)
        np.testing.assert_allclose(scores.model_logprobs, out.model_logprobs, atol=1e-4)


def test_greedy_rows_are_scored():
    params = random_bound(vocabulary_of("a", "b", "ab"), positions=7)
    table = jfsm.compile(jfsm.regex("(ab|b)+a"), params)
    out = jfsm.generate(params, table, [0, 1], max_tokens=5, close_in_budget=True)
    np.testing.assert_allclose(
        jfsm.score(params, table, [0, 1], out, close_in_budget=True).logprobs, out.logprobs, atol=1e-5
    )


def test_strings_pay_for_ending_and_report_the_allowed_mass():
    texts = ["no", "", "cd", "c"]
    scores = jfsm.score(tiny_llama(), jfsm.regex("(no|cd)?"), "Q:", texts)
    assert scores.lengths.tolist() == [2, 1, 3, 2]
    np.testing.assert_allclose(
        scores.model_logprobs.sum(axis=1), [whole_logprob("Q:", t) for t in texts], atol=1e-4
    )
    first = np.exp(next_logprobs("Q:")[-1])
    allowed = [TOKENIZER.token_to_id(piece) for piece in ("no", "n", "c", "<eos>", "<end>")]
    np.testing.assert_allclose(scores.allowed_mass[:, 0], first[allowed].sum(), rtol=1e-4)
    expected = (
        np.array([first[allowed[0]], first[256:258].sum(), first[allowed[2]], 0]) / first[allowed].sum()
    )
    np.testing.assert_allclose(np.exp(scores.logprobs.sum(axis=1)), expected, rtol=1e-4)


def test_text_past_a_stop_string_or_the_budget_is_impossible():
    scores = jfsm.score(
        tiny_llama(), jfsm.regex(".{3,}"), "Q:", ["x.", "x.y", "xyz", "wxyz"], stop_at=".", max_tokens=3
    )
    assert np.isfinite(scores.logprobs.sum(axis=1)).tolist() == [True, False, True, False]
    assert scores.logprobs[0, 2] == scores.model_logprobs[0, 2] == 0


@pytest.mark.parametrize("wrap", [lambda params: params, Wrapped], ids=["forward", "steps"])
def test_gradients_agree_with_finite_differences_beside_a_forbidden_row(wrap):
    params, fsm = tiny_llama(), jfsm.regex("[a-c]+")

    @jax.jit
    @jax.value_and_grad
    def objective(params):
        scores = jfsm.score(wrap(params), fsm, ["Q:", "Question:"], ["cab", "c!c"], temperature=0.8)
        return scores.logprobs[0].sum() + scores.allowed_mass.sum() + jnp.exp(scores.logprobs[1].sum())

    rng = np.random.default_rng(0)
    direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(np.float32), params)
    slope = sum(map(np.vdot, jax.tree.leaves(objective(params)[1]), jax.tree.leaves(direction)))
    up, down = (
        objective(jax.tree.map(lambda w, d, h=h: np.asarray(w) + h * d, params, direction))[0]
        for h in (5e-4, -5e-4)
    )
    assert abs(slope) > 0.1
    np.testing.assert_allclose(slope, (up - down) / 1e-3, rtol=2e-2)


@pytest.mark.slow
def test_generate_is_a_constant_under_grad():
    params, fsm = random_bound(vocabulary_of("a", "b")), jfsm.regex("[ab]{3}")

    def rollout(params):
        return jfsm.generate(params, fsm, [0], key=KEY, max_tokens=3)

    def gain(params, out):
        return (jfsm.score(params, fsm, [0], out).logprobs - out.logprobs).sum()

    inside = jax.jit(jax.grad(lambda params: gain(params, rollout(params))))(params)
    outside = jax.jit(jax.grad(gain))(params, rollout(params))
    assert np.abs(inside.weights["head"]).max() > 0
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), inside, outside)


def test_a_gradient_never_holds_all_the_logits():
    vocabulary = jfsm.Vocabulary([b"%d" % id_ for id_ in range(30_000)], 0)
    fields = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    params = jax.eval_shape(
        lambda: random_model({"model_type": "llama", "vocab_size": 30_000, **fields}, vocabulary, KEY)
    )
    prompts, fsm = np.ones((8, 4), int), jfsm.regex("[0-9]+")
    out = jax.eval_shape(lambda params: jfsm.generate(params, fsm, prompts, max_tokens=128), params)
    gradient = jax.jit(jax.grad(lambda params, out: jfsm.score(params, fsm, prompts, out).logprobs.sum()))
    assert gradient.lower(params, out).compile().memory_analysis().temp_size_in_bytes < 8 * 128 * 30_000 * 4


def test_whole_options_are_ranked():
    questions = [["yes", "no", "yes, but"], ["", "cd"]]
    ranking = jfsm.rank_choices(tiny_llama(), questions, ["Q:", "Question:"])
    expected = np.full((2, 3), -np.inf)
    for row, prompt, options in zip(expected, ["Q:", "Question:"], questions, strict=True):
        row[: len(options)] = [whole_logprob(prompt, option) for option in options]
    np.testing.assert_allclose(ranking.logprobs, expected, atol=1e-4)
    np.testing.assert_allclose(
        ranking.probs, np.exp(expected) / np.exp(expected).sum(1, keepdims=True), atol=1e-5
    )
    assert ranking.best.tolist() == expected.argmax(axis=1).tolist()
    np.testing.assert_allclose(
        jfsm.rank_choices(tiny_llama(), questions[0], "Q:").probs, ranking.probs[0], atol=1e-5
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda params: jfsm.score(params, None, ["a", "b"], ["x"]), "shape"),
        (lambda params: jfsm.score(params, None, ["a", "b"], [["x"], ["y", "z"]]), "equally long"),
        (lambda params: jfsm.score(params, None, "a", ["x", [1, 2]]), "all strings or all token ids"),
        (
            lambda params: jfsm.score(
                params, None, "a", jfsm.generate(random_bound(vocabulary_of("a")), None, [0], max_tokens=1)
            ),
            "another vocabulary",
        ),
        (lambda params: jfsm.rank_choices(params, "yes", "a"), "list of strings"),
        (lambda params: jfsm.rank_choices(params, [["x"], []], ["a", "b"]), "empty"),
        (lambda params: jfsm.rank_choices(params, [["x"]], ["a", "b"]), "1 lists of options for 2"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(jfsm.Error, match=message):
        call(tiny_llama())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sharper:
    wrapped: object

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def forward(self, tokens, mask):
        return 30 * self.wrapped.forward(tokens, mask)


def test_a_wrappers_own_forward_wins_over_the_halves_that_it_passes_on():
    sharp = jfsm.score(Sharper(tiny_llama()), None, "a", "yes").logprobs
    cold = jfsm.score(tiny_llama(), None, "a", "yes", temperature=1 / 30).logprobs
    np.testing.assert_allclose(sharp[0], cold[0], atol=0.1)
    assert abs(sharp[0] - jfsm.score(tiny_llama(), None, "a", "yes").logprobs[0]) > 1


@pytest.mark.parametrize("heal", [False, True])
def test_a_special_tokens_name_stands_for_it(heal):
    ids = TOKENIZER.encode("c" * heal + "hi<mark>yes").ids
    params = reciting(TEXT, *[ids] * len(TEXT))
    fsm, options = jfsm.choice(["yes", "no"]), {"think_until": "<mark>", "heal": heal}
    scores = jfsm.score(params, fsm, "cc", ["hi<mark>yes", "hi<mark>yes<eos>"], **options)
    assert scores.lengths.tolist() == [len(ids) + 1, len(ids) + 2]
    assert (scores.logprobs.sum(axis=1) > -0.1).all()
    assert jfsm.rank_choices(params, ["hi<mark>yes", "hi"], "cc", heal=heal).probs[0] > 0.99
