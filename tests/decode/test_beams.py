import itertools
import re

import jax
import numpy as np
import pytest

import jfsm
from jfsm import Finish
from tests.decode.toys import TEXT, TOKENIZER, constant, random_bound, running_mean, tiny_llama, vocabulary_of

PIECES = ["a", "b", "ab", "."]
PARAMS = random_bound(vocabulary_of(*PIECES, eos=2))
PROMPTS = [[0, 1], [3]]
BUDGET = 3


def every_sequence(prompt):
    """For each sequence of text tokens, its log-probability without and with its ending."""
    longest = np.array(list(itertools.product(range(4), repeat=BUDGET)))
    logits = running_mean(PARAMS.weights, np.hstack([[prompt] * len(longest), longest]))
    logprobs = np.asarray(jax.nn.log_softmax(logits))[:, len(prompt) - 1 :]
    return {
        tuple(ids[:n]): (total := row[np.arange(n), ids[:n]].sum(), total + np.logaddexp(*row[n, 4:]))
        for ids, row in zip(longest.tolist(), logprobs, strict=True)
        for n in range(BUDGET + 1)
    }


def exhaustive(prompt, pattern, penalty=0.0, stop=None):
    best = {}
    for ids, (unended, ended) in every_sequence(prompt).items():
        text, before = ("".join(PIECES[id_] for id_ in part) for part in (ids, ids[:-1]))
        if stop and stop in before:
            continue
        if stop and stop in text:
            text, score = text[: text.index(stop)], unended / len(ids) ** penalty
        elif re.fullmatch(pattern, text):
            score = ended / (len(ids) + 1) ** penalty
        else:
            continue
        best[text] = max(score, best.get(text, -np.inf))
    return sorted(best.items(), key=lambda pair: -pair[1])


def assert_results(texts, scores, expected):
    expected = (expected + [("", -np.inf)] * len(texts))[: len(texts)]
    assert texts == [text for text, _ in expected]
    np.testing.assert_allclose(scores, [score for _, score in expected], atol=1e-4)


@pytest.mark.parametrize("pattern", ["[ab]{0,3}", r"(ab)+\.?|ba", ".*"])
def test_enough_beams_equal_exhaustive_search(pattern):
    for penalty in (0.0, 1.5, -0.5):
        out = jfsm.beam_search(
            PARAMS, jfsm.regex(pattern), PROMPTS, num_beams=64, max_tokens=BUDGET, length_penalty=penalty
        )
        for prompt, texts, scores in zip(PROMPTS, out.text, out.scores, strict=True):
            assert_results(texts, scores, exhaustive(prompt, pattern, penalty))
        np.testing.assert_array_equal(out.matched, np.isfinite(out.scores))


@pytest.mark.parametrize("stop", ["a", "ba", ".ab"])
def test_texts_that_a_stop_string_makes_equal_are_one_result(stop):
    options = {"num_beams": 64, "max_tokens": BUDGET, "stop_at": stop, "include_stop": False}
    out = jfsm.beam_search(PARAMS, jfsm.regex(".*"), PROMPTS, **options)
    assert_results(out.text[0], out.scores[0], exhaustive(PROMPTS[0], ".*", stop=stop))


def test_one_beam_is_greedy():
    options = {"stop_at": "ba", "close_in_budget": True}
    fsm = [None, jfsm.regex(r"[ab]{2,}\.[ab]*")] * 60
    prompts = np.random.default_rng(0).integers(0, 4, (60, 3)).repeat(2, axis=0)
    greedy = jfsm.generate(PARAMS, fsm, prompts, max_tokens=6, **options)
    for penalty in (0, 2):
        beams = jfsm.beam_search(
            PARAMS, fsm, prompts, num_beams=1, max_tokens=6, length_penalty=penalty, **options
        )
        for name in ("tokens", "lengths", "finish_reason", "matched", "forced", "logprobs", "model_logprobs"):
            np.testing.assert_allclose(
                getattr(beams, name)[:, 0], getattr(greedy, name), atol=1e-5, err_msg=name
            )


def test_tokenisations_merge_and_spare_slots_are_empty():
    params = constant(vocabulary_of("a", "aa", "b"), [1, 1, 0, 0])
    # Other tokenisations of "aaa" and "aab" would otherwise crowd "aa b b" out.
    out = jfsm.beam_search(params, jfsm.choice(["aaab", "aabb"]), [0], num_beams=3, max_tokens=5)
    assert out.text == ["aaab", "aabb", ""]
    assert out.finish_reason.tolist() == [Finish.END, Finish.END, Finish.ERROR]
    assert (out.lengths.tolist(), out.scores[2]) == ([3, 3, 0], -np.inf)


@pytest.mark.slow
def test_the_cache_follows_its_beam_under_jit_and_with_a_constraint_for_each_row():
    params, prompts = tiny_llama(), ["one", "and two"]
    table = jfsm.stack([jfsm.regex("[c-k]{3}"), jfsm.regex("[0-9]{2,4}")], params)
    out = jax.jit(lambda params, table: jfsm.beam_search(params, table, prompts, num_beams=5, max_tokens=4))(
        params, table
    )
    scores = jfsm.score(params, table, prompts, out.text)
    assert np.isfinite(scores.logprobs).all()
    np.testing.assert_allclose(out.scores, scores.model_logprobs.sum(axis=2), atol=1e-4)


def test_bad_logits_fail_their_prompt_alone():
    params = constant(vocabulary_of("a", "b"), [0, np.nan, 0], [-np.inf, 0, 0])
    out = jfsm.beam_search(params, jfsm.regex("[ab]"), [[0], [1]], num_beams=2)
    assert (out.text, np.isfinite(out.scores).tolist()) == (
        [["", ""], ["b", ""]],
        [[False, False], [True, False]],
    )


@pytest.mark.parametrize("eos", [0, 1])
def test_k_beams_give_k_distinct_items_even_when_they_are_not_text(eos):
    params = random_bound(jfsm.Vocabulary([None] * (5 + eos), [5] * eos))
    rng = np.random.default_rng(0)
    for count in (3, 7, 40):
        items = [rng.integers(0, 5, rng.integers(0, 5)).tolist() for _ in range(count)]
        out = jfsm.beam_search(
            params, jfsm.from_token_sequences(items, params), PROMPTS, num_beams=6, max_tokens=5
        )
        for indices, tokens, lengths in zip(
            out.item.tolist(), out.tokens.tolist(), out.lengths.tolist(), strict=True
        ):
            found = [
                [id_ for id_ in row[:n] if id_ != 5]
                for index, row, n in zip(indices, tokens, lengths, strict=True)
                if index >= 0
            ]
            assert [items.index(ids) for ids in found] == indices[: len(found)]
            assert len(set(map(tuple, found))) == min(6, len(set(map(tuple, items))))


def test_the_search_is_one_loop_on_the_device():
    run = jax.jit(
        lambda params: jfsm.beam_search(params, jfsm.regex("a+"), [0], num_beams=2, max_tokens=5).scores
    )
    module = jax.export.export(run, platforms=["tpu"])(PARAMS).mlir_module()
    assert (module.count("stablehlo.while"), "_callback" in module) == (1, False)


@pytest.mark.parametrize("options", [{"num_beams": 0}, {"num_beams": 2, "length_penalty": np.nan}])
def test_bad_options_are_named(options):
    with pytest.raises(jfsm.Error, match=list(options)[-1]):
        jfsm.beam_search(PARAMS, None, [0], **options)


def test_a_constraint_that_allows_every_token_is_not_free_text():
    params = constant(vocabulary_of(*"abcd"), [0, 0, 0, 0, -1])
    out = jfsm.beam_search(params, [jfsm.regex("[a-d]*"), None], [[0], [0]], num_beams=2, max_tokens=4)
    assert out.text == [["", "a"], ["aaaa", "aaab"]]


def test_many_tokens_that_stop_alike_do_not_crowd_out_the_rest():
    params = constant(vocabulary_of(" a", " b", " c", " d", "x", "y"), [0, 0, 0, 0, -0.1, -0.2, -9])
    assert jfsm.beam_search(params, jfsm.regex(".*"), [0], num_beams=2, stop_at=" ").text == [" ", "x "]


def test_answers_that_differ_only_in_special_tokens_are_distinct():
    vocabulary = jfsm.Vocabulary.from_tokenizer(TOKENIZER, eos_ids=TEXT.eos_ids[0])
    end, mark, a = jfsm.special("<end>"), jfsm.special("<mark>"), jfsm.literal("a")
    fsm = end | mark | (end + mark) | (mark + end) | (a + end) | (end + a)
    out = jfsm.beam_search(random_bound(vocabulary), fsm, [1], num_beams=7, max_tokens=3)
    rows = [ids[:length] for ids, length in zip(out.tokens.tolist(), out.lengths.tolist(), strict=True)]
    found = [TOKENIZER.decode(ids, skip_special_tokens=False).removesuffix("<eos>") for ids in rows]
    assert sorted(found) == sorted(["", "<end>", "<mark>", "<end><mark>", "<mark><end>", "a<end>", "<end>a"])
