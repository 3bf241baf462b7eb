"""Tokens that span the prompt's end or a marker's, judged by the `regex` package's partial matches."""

import functools
import itertools
import operator
import warnings
from typing import NamedTuple

import jax
import numpy as np
import pytest
import regex

import jfsm
from jfsm import Finish
from tests.decode.passes import assert_same, prompts_of
from tests.decode.toys import (
    Wrapped,
    byte_tokenizer,
    constant,
    random_bound,
    reciting,
    running_mean,
    vocabulary_of,
)

KEY = jax.random.key(0)
LONGER = [
    "  ",
    "   ",
    " a",
    " ab",
    " aab:",
    "ab",
    "ab",
    "ba",
    "b: ",
    ": ",
    ": a",
    ": ba",
    "a: : b",
    "  a: ab",
]
PIECES = [*"ab: ", *LONGER, None]
VOCABULARY = vocabulary_of(*PIECES)
SPECIAL, EOS = len(PIECES) - 1, len(PIECES)
UNIFORM = constant(VOCABULARY, *np.zeros((len(VOCABULARY), len(VOCABULARY))))


def rows_of(out):
    out = jax.device_get(out)
    texts, thoughts = np.array(out.text, object), np.array(out.thinking, object)
    for row in np.ndindex(texts.shape):
        yield row[0], jax.tree.map(lambda leaf, row=row: leaf[row], out), thoughts[row], texts[row]


@pytest.mark.parametrize(("heal", "marker"), [(True, None), (False, ": "), (True, ": "), (True, "a")])
@pytest.mark.parametrize("pattern", ["(ab)+", " ?[ab]{0,2}: a", "[ab: ]*"])
def test_every_token_that_keeps_to_the_bytes_is_allowed_and_no_other(heal, marker, pattern):
    prompts = [[0, last] for last in range(SPECIAL + 1)]
    options = {"heal": heal, "think_until": marker, "max_tokens": 4, "top_logprobs": len(VOCABULARY)}
    out = jfsm.generate(UNIFORM, jfsm.regex(pattern), prompts, key=KEY, num_samples=6, **options)

    def split(owed, written):
        """The thinking and the answer, which is None until it has begun."""
        if not marker:
            return "", written[len(owed) :] if len(written) >= len(owed) else None
        thinking, found, answer = written[len(owed) :].partition(marker)
        return thinking, answer if found else None

    def is_allowed(owed, written, token):
        answer = split(owed, written)[1]
        if token == EOS:
            return answer is not None and regex.fullmatch(pattern, answer)
        if token == SPECIAL:
            return marker and answer is None and len(written) >= len(owed)
        written += PIECES[token]
        answer = split(owed, written)[1]
        return written[: len(owed)] == owed[: len(written)] and regex.fullmatch(
            pattern, answer or "", partial=True
        )

    for prompt, row, thinking, text in rows_of(out):
        owed, written = (PIECES[prompt] or "") * heal, ""
        for token, allowed in zip(row.tokens[: row.lengths], row.top_tokens, strict=False):
            expected = {id_ for id_ in range(len(VOCABULARY)) if is_allowed(owed, written, id_)}
            assert set(allowed.tolist()) - {-1} == expected, (owed, written)
            written += "" if token >= SPECIAL else PIECES[token]
        thought, answer = split(owed, written)
        assert (thinking, text) == (thought, answer or "")
        assert row.matched == (answer is not None and bool(regex.fullmatch(pattern, answer)))


@pytest.mark.slow
@pytest.mark.parametrize("marker", [None, ": "])
def test_every_row_closes_in_budget(marker):
    prompts, pattern = [[0, last] for last in range(SPECIAL)], "(ab){2,}:"
    options = {"heal": True, "think_until": marker, "close_in_budget": True}
    out = jfsm.generate(
        UNIFORM, jfsm.regex(pattern), prompts, key=KEY, num_samples=20, max_tokens=5, **options
    )
    assert all(regex.fullmatch(pattern, text) for text in itertools.chain(*out.text))
    with pytest.raises(jfsm.UnsatisfiableError, match=f"takes {4 + bool(marker)} tokens, with .*`heal`"):
        jfsm.generate(UNIFORM, jfsm.regex(pattern), prompts, max_tokens=3, **options)


@pytest.mark.parametrize("include_stop", [False, True])
@pytest.mark.parametrize("unused", ["z", "z" * 600])
def test_stop_strings_see_only_what_follows_the_prompt(include_stop, unused):
    params = reciting(VOCABULARY, [PIECES.index(" aab:")])
    options = {"heal": True, "stop_at": [" a", "aa", unused], "include_stop": include_stop, "max_tokens": 4}
    stream = jfsm.stream(params, None, [0, PIECES.index(" ")], **options)
    assert "".join(stream) == stream.generation.text == "aa" * include_stop
    assert (stream.generation.lengths, stream.generation.finish_reason) == (1, Finish.STOP)


def test_a_token_that_spans_the_boundary_is_one_token_of_thinking():
    params = reciting(VOCABULARY, [PIECES.index(" aab:"), 0, 0, 0])
    out = jfsm.generate(params, None, [0, 3], heal=True, think_until="b", think_tokens=0, max_tokens=4)
    assert out.thinking == ""
    out = jfsm.generate(params, None, [0, 3], heal=True, think_until="  ", think_tokens=2, max_tokens=4)
    assert out.thinking == "aab:a"


def test_the_text_starts_after_the_prompt_as_given():
    params = reciting(vocabulary_of("http", ":", "://", "x"), [2, 3])
    out = jfsm.generate(params, None, [0, 1], heal=True, max_tokens=4)
    assert (out.text, out.tokens.tolist()[:2]) == ("//x", [2, 3])


def test_the_model_reads_the_prompt_less_its_last_token_unless_that_is_special_or_alone():
    params, fsm = random_bound(VOCABULARY), jfsm.regex("[ab]+")
    prompts = [[1, 2, 3], [1, SPECIAL], [3]]
    healed = jfsm.generate(params, fsm, prompts, heal=True, max_tokens=3)
    assert (prompts_of(healed), healed.healed.tolist()) == ([[1, 2], *prompts[1:]], [True, False, False])
    for prompt, tokens, length, logprobs in zip(
        prompts_of(healed), healed.tokens.tolist(), healed.lengths, healed.model_logprobs, strict=True
    ):
        logits = running_mean(params.weights, np.array([prompt + tokens]))[0, len(prompt) - 1 : -1]
        np.testing.assert_allclose(
            logprobs[:length], jax.nn.log_softmax(logits)[np.arange(3), np.array(tokens)][:length], atol=1e-5
        )
    assert [PIECES[token][0] == " " for token in healed.tokens[:, 0]] == [True, False, False]


def test_half_a_character_is_healed():
    params = reciting(vocabulary_of(b"\xc3", b"\xa9", b"\xa9a", "a"), [2, 3])
    assert jfsm.generate(params, jfsm.regex("aa"), [0, 1], heal=True, max_tokens=4).text == "aa"


def test_a_new_prompt_compiles_nothing(compiled):
    for prompt in ([0, 3], [1, 2, 8], [SPECIAL]):
        compiled.clear()
        jfsm.generate(UNIFORM, jfsm.regex("[ab]+"), prompt, heal=True, max_tokens=4)
        assert prompt == [0, 3] or not compiled


def test_a_catalogue_keeps_its_own_tokens():
    catalogue = jfsm.from_token_sequences([[0, 1]], VOCABULARY)
    with pytest.raises(jfsm.UnsupportedError, match=r"`heal`.*`from_token_sequences`"):
        jfsm.generate(UNIFORM, catalogue, [0, 3], heal=True)
    params = reciting(VOCABULARY, [PIECES.index(": a")])
    out = jfsm.generate(params, catalogue, [0], think_until=": ", think_tokens=0, max_tokens=4)
    assert out.tokens.tolist()[:3] == [PIECES.index(": "), 0, 1]


WORDS = jfsm.Vocabulary.from_tokenizer(byte_tokenizer(" Rome", " Oslo"), eos_ids=256)
CITIES = ["Rome", "Oslo"]


@pytest.mark.slow
def test_strings_are_scored_in_the_tokens_that_span_the_boundary():
    params, fsm, prompts = random_bound(WORDS), jfsm.choice(CITIES), ["to ", "to", "é", "<end>"]
    joined = jfsm.score(
        params, None, ["to", "t"], [[" Rome", " Oslo"], ["oRome", "oOslo"]]
    ).model_logprobs.sum(-1)
    scores = jfsm.score(params, fsm, prompts, [CITIES] * 4, heal=True)
    assert np.isfinite(scores.logprobs).all()
    assert scores.lengths[:, 0].tolist() == [2, 6, 6, 5]
    np.testing.assert_allclose(scores.model_logprobs.sum(-1)[:2], joined, atol=1e-4)

    ranking = jfsm.rank_choices(Wrapped(params), CITIES, prompts, heal=True)
    np.testing.assert_allclose(ranking.logprobs, scores.model_logprobs.sum(-1), atol=1e-4)
    beams = jfsm.beam_search(params, fsm, "to ", num_beams=4, max_tokens=6, heal=True)
    assert sorted(beams.text[:2]) == sorted(CITIES)
    np.testing.assert_allclose(beams.scores[:2], -np.sort(-joined[0]), atol=1e-4)

    rows = [byte_tokenizer().encode(prompt).ids for prompt in prompts]
    ids = np.array([[0] * (3 - len(row)) + row for row in rows])
    rank = jax.jit(lambda ids: jfsm.rank_choices(params, CITIES, ids, prompt_mask=ids > 0, heal=True))
    np.testing.assert_allclose(rank(ids).logprobs, ranking.logprobs, atol=1e-4)


def needs_healing(piece, pattern):
    """The rule of the default, from the pieces' own text."""
    if pattern is None:
        return piece.endswith(" ")
    firsts = {other[0] for other in PIECES[:-1] if regex.fullmatch(pattern, other, partial=True)}
    joined = {first for first in firsts if any(other.startswith(piece + first) for other in PIECES[:-1])}
    return 2 * len(joined) > len(firsts)


def test_by_default_a_row_heals_if_its_last_token_would_join_most_of_its_first_bytes():
    patterns = [None, "a+", "[ab]+", "[ab:]+", " b", "b|:", ""]
    cases = list(itertools.product(range(SPECIAL), patterns))
    prompts, params = np.array([[0, last] for last, _ in cases]), random_bound(VOCABULARY)
    table = jfsm.stack([None if pattern is None else jfsm.regex(pattern) for _, pattern in cases], params)
    generate = functools.partial(jfsm.generate, params, max_tokens=4)
    out = jax.device_get(generate(table, prompts))
    assert out.healed.tolist() == [needs_healing(PIECES[last], pattern) for last, pattern in cases]
    assert 10 < out.healed.sum() < len(cases) - 10
    for heal in (False, True):
        rows = operator.itemgetter(out.healed == heal)
        assert_same(
            *(jax.tree.map(rows, each) for each in (out, jax.device_get(generate(table, prompts, heal=heal))))
        )
    assert_same(jax.jit(generate)(table, prompts), out)


@pytest.mark.slow
def test_every_function_heals_by_default():
    params, fsm, prompts = random_bound(WORDS), jfsm.choice(CITIES), ["to ", "to"]
    options, ids = {"max_tokens": 6}, np.array([byte_tokenizer().encode(text).ids for text in ("to ", "-to")])
    results = [
        jfsm.beam_search(params, fsm, prompts, num_beams=1, **options),
        jfsm.smc(params, fsm, prompts, num_particles=1, key=KEY, **options),
        *jfsm.generate_batches(params, fsm, prompts, progress=False, **options),
    ]
    assert [np.ravel(each.healed).tolist() for each in results] == [[True, False]] * 3
    expected = jfsm.score(params, None, ["to", "-to"], [[" Rome", " Oslo"], CITIES]).model_logprobs.sum(-1)
    rank = functools.partial(jfsm.rank_choices, params, CITIES)
    score = jax.jit(lambda table: jfsm.score(params, table, ids, [CITIES] * 2).model_logprobs.sum(-1))
    for found in (rank(ids).logprobs, jax.jit(rank)(ids).logprobs, score(jfsm.compile(fsm, params))):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
def test_each_of_many_constraints_decides_for_its_own_row(monkeypatch):
    for module in ("inputs.call", "running"):
        monkeypatch.setattr(f"jfsm.decode.{module}.MANY_CONSTRAINTS", 1)
    fsm = [jfsm.regex("a{2}"), jfsm.regex(":"), jfsm.regex(":+"), jfsm.regex("b"), None]
    params, prompts = random_bound(VOCABULARY), [[0, 3]] * 5
    out = jfsm.generate(params, fsm, prompts, batch_size=1, max_tokens=3)
    assert out.healed.tolist() == [True, False, False, False, True]
    assert_same(out, jfsm.generate(params, fsm, prompts, max_tokens=3))


def test_healing_does_not_spend_the_token_that_the_answer_needs():
    params, fsm = constant(vocabulary_of("A", " ", " A"), *[[1, 9, 0, 0]] * 2), jfsm.choice(["A"])
    for options, tokens in [
        ({"max_tokens": 2}, [1, 0]),
        ({"max_tokens": 1}, [2]),
        ({"max_tokens": 1, "close_in_budget": True}, [0]),
    ]:
        out = jfsm.generate(params, fsm, [0, 1], **options)
        assert (out.tokens.tolist(), out.text) == (tokens, "A")
    # No token holds a space and a digit, so to span the boundary would be to bar an answer.
    params = constant(vocabulary_of("1", " ", "A", "B", " A", " B"), *[[5, 9, 0, 0, 0, 0, 0]] * 2)
    for max_tokens in (1, 2):
        out = jfsm.generate(params, jfsm.regex("[1AB]"), [0, 1], max_tokens=max_tokens)
        assert (out.text, out.healed) == ("1", max_tokens == 2)


class Normalised(NamedTuple):
    def init(self, tokens, mask, vocab_size):
        return None

    def process(self, state, logits, step):
        return jax.nn.log_softmax(logits)

    def advance(self, state, tokens):
        return None


def test_a_processor_that_moves_all_logits_changes_no_healed_row():
    params = constant(vocabulary_of("A", " ", " A"), *[[11, 19, 20, 10]] * 2)
    generate = functools.partial(jfsm.generate, params, jfsm.choice(["A"]), [0, 1], max_tokens=2)
    assert_same(generate(processors=[Normalised()]), generate())


def test_a_bias_for_a_token_without_its_space_still_holds():
    params = constant(vocabulary_of("A", " ", " B"), *[[0, 1, 5, 0]] * 2)
    assert (
        jfsm.generate(
            params, None, [0, 1], max_tokens=2, processors=[jfsm.processors.logit_bias({0: 100})]
        ).text
        == "A"
    )


def test_a_catalogue_cannot_heal_so_it_warns_once_at_the_callers_line():
    vocabulary = vocabulary_of("a", " ", " a")
    params, catalogue = (
        constant(vocabulary, *[[0, 0, 0, 0]] * 2),
        jfsm.from_token_sequences([[0]], vocabulary),
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        for prompt in ([0, 1], [1, 1], [1, 0]):
            assert not jfsm.generate(params, catalogue, prompt).healed
    assert [(each.filename, "start of each item" in str(each.message)) for each in caught] == [
        (__file__, True)
    ]
