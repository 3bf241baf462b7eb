"""Values for each prompt, the rows of a result, and prompts from other libraries."""

import collections

import jax
import numpy as np
import pytest

import jfsm
from jfsm import Finish
from tests.decode.passes import assert_same, prompts_of
from tests.decode.test_prompts import TOKENIZER, USER
from tests.decode.toys import Wrapped, random_bound, reciting, tiny_llama, vocabulary_of

LETTERS = vocabulary_of(*"abcd", "ab")
KEYS = jax.random.split(jax.random.key(0), 3)


@pytest.mark.slow
@pytest.mark.parametrize("traced", [False, True])
def test_each_prompt_gets_what_it_would_alone_with_its_own_values(traced):
    params, fsm = random_bound(LETTERS, positions=80), jfsm.regex("[a-d]{2,}")
    ids = np.array([[0, 0], [1, 0], [2, 3]])
    each = {"max_tokens": [9, 3, 12], "stop_at": [["cd", "bb"], [], ["a"]]}
    shared = {"num_samples": 2, "include_stop": False, "close_in_budget": True}

    def generate(ids):
        out = jfsm.generate(params, fsm, ids, key=KEYS, **each, **shared)
        return out, jfsm.score(params, fsm, ids[::-1], out[::-1]).logprobs[::-1]

    out, logprobs = (jax.jit(generate) if traced else generate)(ids)
    for row in range(3):
        own = {name: values[row] for name, values in each.items()}
        # A wrapper's shapes are rounded up, so these calls share a program.
        alone = jfsm.generate(Wrapped(params), fsm, ids[row], key=KEYS[row], **own, **shared)
        assert out.text[row] == alone.text
    assert (out.finish_reason == Finish.STOP).any()
    np.testing.assert_allclose(logprobs, out.logprobs, atol=1e-4)


@pytest.mark.parametrize("padding", [0, 600], ids=["by tokens", "by bytes"])
def test_a_row_stops_only_at_its_own_strings(padding):
    params, stops = reciting(LETTERS, [0, 1, 2, 3]), [["bc", "d" * (padding + 2)], ["b"], []]
    options = {"stop_at": stops, "include_stop": False, "max_tokens": 8}
    assert jfsm.generate(params, None, [[0]] * 3, batch_size=2, **options).text == ["a", "a", "abcd"]
    pieces = jfsm.stream(params, None, [[0]] * 3, chunk_tokens=1, **options)
    assert ["".join(row) for row in zip(*pieces, strict=True)] == ["a", "a", "abcd"]


def test_each_chat_has_its_own_options_and_is_scored_with_them():
    params, chats = random_bound(jfsm.Vocabulary.from_tokenizer(TOKENIZER)), [[USER]] * 2
    out = jfsm.generate(params, None, chats, chat_options=[None, {"enable_thinking": True}], max_tokens=3)
    assert [TOKENIZER.decode(ids).endswith("hm") for ids in prompts_of(out)] == [False, True]
    np.testing.assert_allclose(
        jfsm.score(params, None, chats, out[::-1]).logprobs, out.logprobs[::-1], atol=1e-4
    )
    np.testing.assert_allclose(
        jfsm.score(params, None, chats[0], out[1]).logprobs, out.logprobs[1], atol=1e-4
    )
    with pytest.raises(jfsm.Error, match="3 dicts for 2 prompts"):
        jfsm.generate(params, None, chats, chat_options=[{"tools": None}] * 3)


@pytest.fixture(scope="module")
def samples():
    options = {"key": KEYS, "num_samples": 2, "max_tokens": 5, "keep_context": True}
    return jfsm.generate(random_bound(LETTERS), None, [[0], [1, 2], [3]], **options)


@pytest.mark.parametrize(
    "rows", [1, -1, slice(1, None), [2, 0], np.array([True, False, True]), (1, 0), np.s_[:, 1]], ids=str
)
def test_rows_are_picked_as_numpy_picks_them(samples, rows):
    picked = samples[rows]
    assert picked.text == np.array(np.array(samples.text, object)[rows], object).tolist()
    np.testing.assert_array_equal(picked.logprobs, np.asarray(samples.logprobs)[rows])
    whole = np.asarray(samples.context.tokens).reshape(3, 2, -1)[rows]
    np.testing.assert_array_equal(picked.context.tokens, whole.reshape(-1, whole.shape[-1]))


def test_a_filter_may_leave_no_row(samples):
    none = samples[~samples.matched]
    assert (none.text, none.tokens.shape, none.context, repr(none)) == (
        [],
        (0, 5),
        None,
        "Generation(0 rows)",
    )


def test_the_contexts_of_mapped_calls_follow_their_rows():
    params, ids = random_bound(LETTERS), np.arange(12).reshape(3, 2, 2) % 5
    out = jax.vmap(lambda ids: jfsm.generate(params, None, ids, max_tokens=2, keep_context=True))(ids)
    np.testing.assert_array_equal(out[1].context.tokens[:, :2], ids[1])


def test_an_index_that_is_out_of_range(samples):
    for rows in (3, "a", 1.0, (0, 0, 0)):
        with pytest.raises(jfsm.Error, match="out of range for a Generation of 3 × 2 rows"):
            samples[rows]
    picked = jax.jit(lambda out, rows: out[rows])(samples, np.array([2, 7]))
    assert picked.text[0] == samples.text[2]
    assert (picked.finish_reason[1] == Finish.ERROR).all()


@pytest.mark.parametrize("library", ["collections", "pandas", "datasets"])
def test_prompts_may_be_any_sequence_of_strings(library):
    texts, module = ["one", "and two", "3"], pytest.importorskip(library)
    column = {
        "collections": lambda values: collections.deque(values),
        "pandas": lambda values: module.Series(values, index=[7, 0, 2]),
        "datasets": lambda values: module.Dataset.from_dict({"x": values})["x"],
    }[library]
    stops, lengths = [["a"], ["b", "c"], ["d"]], [3, 4, 2]
    found = jfsm.generate(
        tiny_llama(), None, column(texts), max_tokens=column(lengths), stop_at=column(stops)
    )
    assert_same(found, jfsm.generate(tiny_llama(), None, texts, max_tokens=lengths, stop_at=stops))


def test_a_whole_table_is_not_taken_for_its_column_names():
    with pytest.raises(jfsm.Error, match="not a DataFrame"):
        jfsm.generate(tiny_llama(), None, pytest.importorskip("pandas").DataFrame({"prompt": ["a", "b"]}))
