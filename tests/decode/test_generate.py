import dataclasses
import re

import interegular
import jax
import numpy as np
import pytest

import jfsm
from jfsm import Finish
from tests.decode.toys import Wrapped, constant, random_bound, reciting, running_mean, vocabulary_of

LETTERS = vocabulary_of("a", "b", "c", "ab", "ca", " ", "1", "12")


def assert_same(one, other):
    for name in ("tokens", "lengths", "finish_reason", "matched"):
        np.testing.assert_array_equal(getattr(one, name), getattr(other, name))
    for name in ("logprobs", "model_logprobs"):
        np.testing.assert_allclose(getattr(one, name), getattr(other, name), atol=1e-4)


@pytest.mark.parametrize("dense", [False, True])
def test_rows_end_in_a_match_and_say_so(dense):
    patterns = ["[abc]{2,5} [0-9]+", "(ab|ca)*c", r"(?=.*1)\w{3}", "a?", "((?!ab).){4}"] * 100
    params = random_bound(LETTERS)
    table = jfsm.stack([jfsm.regex(pattern) for pattern in patterns[:5]], params)[np.arange(500) % 5]
    prompts = np.random.default_rng(0).integers(0, 8, (500, 3))
    out = jfsm.generate(
        params, table.dense() if dense else table, prompts, key=jax.random.key(0), max_tokens=8
    )
    out = jax.device_get(out)
    assert out.matched.tolist() == [match is not None for match in map(re.fullmatch, patterns, out.text)]
    ended = out.finish_reason == Finish.END
    assert ended.reshape(100, 5).any(axis=0).all()
    assert out.matched[ended].all()
    assert (out.finish_reason[~ended] == Finish.LENGTH).all()
    assert (out.lengths[~ended] == 8).all()
    past = np.arange(8)[None] >= out.lengths[:, None]
    assert (out.tokens[past] == 8).all()
    assert not out.logprobs[past].any()
    assert not out.model_logprobs[past].any()


def test_free_greedy_decoding_is_the_plain_python_loop():
    params = random_bound(vocabulary_of(*"abcdef", eos=0))
    tokens = [3, 1, 4]
    for _ in range(6):
        tokens.append(int(running_mean(params.weights, np.array([tokens]))[0, -1].argmax()))
    out = jfsm.generate(params, None, [3, 1, 4], max_tokens=6)
    assert out.tokens.tolist() == tokens[3:]
    assert (out.finish_reason, bool(out.matched)) == (Finish.LENGTH, True)


@pytest.mark.slow
def test_each_row_of_a_padded_batch_equals_that_row_alone():
    params = random_bound(LETTERS)
    rows = [[1], [2, 3, 4, 0], [5, 0]]
    keys = jax.random.split(jax.random.key(0), 3)

    def run(prompt, key, mask=None):
        return jfsm.generate(params, jfsm.regex("[a-c ]+"), prompt, prompt_mask=mask, key=key, max_tokens=6)

    ragged = run(rows, keys)
    for index, row in enumerate(rows):
        assert_same(jax.tree.map(lambda leaf, index=index: leaf[index], ragged), run(row, keys[index]))
    left = np.array([[-1, -1, -1, 1], [2, 3, 4, 0], [-1, -1, 5, 0]])
    right = np.array([[1, -1, -1, -1], [2, 3, 4, 0], [5, 0, -1, -1]])
    for padded in (left, right):
        assert_same(ragged, run(padded, keys, padded >= 0))
        assert_same(ragged, jax.jit(run)(padded, keys, (padded >= 0).astype(np.int32)))


def test_one_key_gives_rows_different_draws_and_old_style_keys_work():
    params = constant(vocabulary_of(*"abcd", eos=0), [0, 0, 0, 0])
    new, old = (
        jfsm.generate(params, None, [[0]] * 8, key=make(3), max_tokens=20)
        for make in (jax.random.key, jax.random.PRNGKey)
    )
    assert len(set(new.text)) == 8
    assert new.text == old.text


def test_max_tokens_only_cuts_a_sampled_row():
    params = constant(vocabulary_of(*"abcd", eos=0), [0, 0, 0, 0])
    short, long = (
        jfsm.generate(params, None, [[0]] * 8, key=jax.random.key(0), max_tokens=n) for n in (20, 300)
    )
    assert (short.tokens.shape, long.tokens.shape) == ((8, 20), (8, 300))
    assert [text[:20] for text in long.text] == short.text


def test_a_finished_row_is_frozen_while_the_other_goes_on():
    params = constant(vocabulary_of("a", "b"), [1, 0, 0], [0, 1, 0])
    out = jfsm.generate(params, jfsm.regex("a|bbbb"), [[0], [1]], max_tokens=5)
    assert out.tokens.tolist() == [[0, 2, 2, 2, 2], [1, 1, 1, 1, 2]]
    assert out.lengths.tolist() == [1, 4]
    assert out.finish_reason.tolist() == [Finish.END] * 2


@pytest.mark.parametrize(
    ("pattern", "max_tokens", "text", "length", "finish", "matched"),
    [
        ("aa", 9, "aa", 2, Finish.END, True),
        ("aa", 2, "aa", 2, Finish.END, True),
        ("aa", 1, "a", 1, Finish.LENGTH, False),
        ("a+", 2, "aa", 2, Finish.LENGTH, True),
        ("b+", 2, "b", 2, Finish.END, True),
        ("", 2, "", 0, Finish.END, True),
    ],
)
def test_endings(pattern, max_tokens, text, length, finish, matched):
    params = constant(vocabulary_of("a", "b"), [3, 1, 2])
    out = jfsm.generate(params, jfsm.regex(pattern), [0], max_tokens=max_tokens)
    assert (out.text, out.lengths, out.finish_reason, out.matched) == (text, length, finish, matched)


def test_every_end_of_text_id_ends_a_row_but_only_at_a_match():
    vocabulary = vocabulary_of("a", eos=2)
    out = jfsm.generate(
        constant(vocabulary, [0, 5, 0], [0, 0, 5]), jfsm.regex("a{2,}"), [[0], [1]], max_tokens=3
    )
    assert out.tokens.tolist() == [[0, 0, 1], [0, 0, 2]]


@pytest.mark.parametrize("dense", [False, True])
def test_end_of_text_ids_come_from_params_and_not_from_the_table(dense):
    table = jfsm.compile(jfsm.regex("a+"), jfsm.Vocabulary([b"a", None, None], [1]))
    params = constant(jfsm.Vocabulary([b"a", None, None], [2]), [0, 9, 5])
    assert jfsm.generate(params, table.dense() if dense else table, [0], max_tokens=2).tokens.tolist() == [
        0,
        2,
    ]


@pytest.mark.parametrize("fsm", [None, jfsm.regex("[0-8]*")])
def test_logits_past_the_vocabulary_are_never_sampled(fsm):
    params = constant(vocabulary_of(*"012345678"), [0] * 10 + [20] * 6)
    out = jfsm.generate(params, fsm, [[0]] * 50, key=jax.random.key(0), max_tokens=4)
    assert out.tokens.max() == 9
    assert (out.model_logprobs[:, 0] < -20).all()


def test_trailing_special_tokens_need_no_logits():
    params = constant(jfsm.Vocabulary([b"a", None, None], [1]), [1, 0])
    assert jfsm.generate(params, jfsm.regex("aa"), [0]).text == "aa"


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.0}, {"top_k": 2, "top_p": 0.9, "min_p": 0.1}], ids=str
)
def test_unusable_logits_fail_their_row_alone(options):
    inf, nan = np.inf, np.nan
    rows = [[-inf, -inf, 0, 0], [nan, 0, 0, 0], [0, inf, 0, 0], [0, -inf, nan, inf], [-inf, 0, 0, 0]]
    key = jax.random.key(0) if options else None
    params = constant(vocabulary_of(*"abcd"), *[[*row, 0] for row in rows])
    out = jfsm.generate(params, jfsm.regex("[ab]"), [[row] for row in range(5)], key=key, **options)
    assert out.finish_reason.tolist() == [Finish.ERROR] * 3 + [Finish.END] * 2
    assert out.text == ["", "", "", "a", "b"]
    assert np.isfinite(out.logprobs).all()


def test_text_keeps_spaces_and_drops_special_tokens_and_an_unfinished_character():
    fox = "🦊".encode()
    params = reciting(vocabulary_of(" a ", None, fox[:1], fox[1:]), [0, 1, 2, 3, 2])
    assert jfsm.generate(params, None, [0]).text == " a 🦊"
    assert jfsm.generate(params, jfsm.choice(["🦊🦊"]), [0], max_tokens=3).text == "🦊"


def test_a_bare_interegular_fsm_is_a_constraint():
    words, keyword = (interegular.parse_pattern(pattern).to_fsm() for pattern in ("[fi]{2}", "if"))
    params = reciting(vocabulary_of("i", "f"), [0, 1])
    assert jfsm.generate(params, words, [0]).text == "if"
    assert jfsm.generate(params, words - keyword, [0]).text == "ii"


def test_bind_never_sees_more_than_the_prompt_plus_max_tokens():
    params = random_bound(LETTERS, positions=5)
    assert jfsm.generate(params, jfsm.regex("[ab ]{9}"), [1, 2], max_tokens=3).lengths == 3


def test_forward_of_a_bound_function_ignores_padding():
    params = random_bound(LETTERS)
    tokens = np.array([[7, 7, 1, 2], [1, 2, 7, 7]])
    logits = params.forward(tokens, tokens != 7)
    expected = running_mean(params.weights, np.array([[1, 2]]))[0]
    np.testing.assert_allclose([logits[0, 2:], logits[1, :2]], [expected] * 2, atol=1e-5)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Suppressing(Wrapped):
    suppressed_ids = (0, 2)


def test_a_models_suppressed_tokens_are_masked():
    params = Suppressing(constant(vocabulary_of(*"abcd"), [9, 2, 8, 1, 0]))
    assert jfsm.generate(
        params, None, [0], think_until="d", think_tokens=1, max_tokens=3
    ).tokens.tolist() == [1, 3, 1]
    out = jfsm.generate(params, jfsm.regex("[acd]"), [0], max_tokens=1, close_in_budget=True)
    assert (out.text, out.logprobs.tolist(), bool(out.forced)) == ("d", [0], False)
    assert jfsm.score(params, None, [0], out).allowed_mass[0] < 0.01
